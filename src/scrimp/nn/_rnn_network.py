"""Running some layers of a recurrent network over one segment of time steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from torch import Tensor

from scrimp.ops._compute import Compute
from scrimp.ops._dropout import KeyedDropout, SequenceRows
from scrimp.ops.recurrent._cells import CellWeights, State
from scrimp.ops.recurrent._sweep import Sweep, step_rows

Key = tuple[int, int]  # a layer, and 0 for forward in time or 1 for backward
States = dict[Key, State]
# (output gradient, state gradients, whether to accumulate weight gradients) -> input gradient
Backward = Callable[[Tensor, States, bool], Tensor]


@dataclass(frozen=True)
class Timeline:
    """Slices sequences by time, whether they are (time, batch, width) or packed (rows, width)."""

    sizes: Sequence[int]  # the batch size at each time step
    keyed_rows: SequenceRows | None = None  # for dropout

    @cached_property
    def _starts(self) -> list[int]:
        return list(accumulate(self.sizes, initial=0))

    def rows(self, span: slice) -> slice:
        """Return the packed rows that belong to the time steps in `span`."""
        return slice(self._starts[span.start], self._starts[span.stop])

    def part(self, sequences: Tensor, span: slice) -> Tensor:
        """Return a view of the time steps in `span`."""
        is_packed = sequences.dim() != 3
        if is_packed:
            return sequences[self.rows(span)]
        return sequences[span]

    def load(self, sequences: Tensor, span: slice, compute: Compute) -> Tensor:
        """Copy the time steps in `span` into the arena, as contiguous rows."""
        part = self.part(sequences, span)
        return compute.take(*part.shape).copy_(part).flatten(0, -2)


class _Layer(NamedTuple):
    """A layer that has run over a segment."""

    number: int
    input_size: int
    sweeps: list[tuple[Key, slice, Sweep]]  # for each cell, with its columns of the output


@dataclass(frozen=True)
class Network:
    """The cells of a recurrent network, which can be run on any segment of its input."""

    kind: str
    weights: dict[Key, CellWeights]
    timeline: Timeline
    dropout: KeyedDropout | None  # applied to the input of every layer but the first
    plain_sweep: type[Sweep]
    saving_sweep: type[Sweep]  # for a run that saves its activations

    def use_weights(self, weights: dict[Key, CellWeights]) -> None:
        """Run with these from now on. Only the backward pass has buffers for their gradients."""
        self.weights.update(weights)

    def run(
        self,
        x: Tensor,
        span: slice,
        states: States,
        compute: Compute,
        keep: bool,
        known: Tensor | None = None,
    ) -> tuple[Tensor, Backward]:
        """Run the cells in `states` on the rows `x`. Return the output and a backward function.

        `states` is advanced in place, and `x` may be overwritten. `keep` saves the activations that
        the backward function needs. With one direction, `known` may give the output of an earlier
        run, which the last cell then reuses.
        """
        keys = list(states)
        steps = step_rows(self.timeline.sizes[span])
        make_sweep = self.saving_sweep if keep else self.plain_sweep
        layers: list[_Layer] = []
        for layer in sorted({layer for layer, _ in keys}):
            self._drop_(x, layer, span, compute)
            ours = [key for key in keys if key[0] == layer]
            size = states[ours[0]][0].shape[1]  # of one cell's h
            out = compute.take(len(x), len(ours) * size)
            sweeps = []
            for place, key in enumerate(ours):
                _, is_reversed = key
                order = steps[::-1] if is_reversed else steps
                sweep = make_sweep(self.kind, self.weights[key], order, compute)
                columns = slice(place * size, (place + 1) * size)
                if known is not None and key == keys[-1]:
                    out.view(known.shape).copy_(known)
                    sweep.replay(x, states[key], out)
                else:
                    sweep.forward(x, states[key], out[:, columns], keep)
                sweeps.append((key, columns, sweep))
            layers.append(_Layer(layer, x.shape[1], sweeps))
            x = out

        def backward(grad: Tensor, state_grads: States, learn: bool) -> Tensor:
            for layer, width, sweeps in reversed(layers):
                x_grad = compute.take(len(grad), width).zero_()
                for key, columns, sweep in sweeps:
                    sweep.backward(grad[:, columns], state_grads[key], x_grad, learn)
                grad = self._drop_(x_grad, layer, span, compute)
            return grad

        return x, backward

    def _drop_(self, x: Tensor, layer: int, span: slice, compute: Compute) -> Tensor:
        """Apply dropout in place. A row's mask is the same however time is split into segments."""
        if self.dropout is None or not layer:
            return x
        assert self.timeline.keyed_rows is not None
        keys = self.dropout.token_keys(*self.timeline.keyed_rows.places(span))
        return self.dropout.drop_(x, keys, layer, compute.arena)
