"""Sweeps, which run one direction of one recurrent layer over a segment of time.

Rows are packed by time step, longest sequence first, as in a `PackedSequence`. A state holds the
whole batch, but a step updates only its first rows. So a finished sequence keeps its final state,
and in reverse a sequence that has not begun keeps its initial state.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Protocol

from torch import Tensor

from scrimp.ops._compute import Compute
from scrimp.ops.recurrent._cells import CELLS, CellWeights, State


def step_rows(sizes: Sequence[int]) -> list[slice]:
    """Return the slice of rows of each time step, given each step's batch size."""
    return [slice(*bounds) for bounds in pairwise(accumulate(sizes, initial=0))]


def running(steps: Sequence[slice], state: State) -> Iterator[tuple[slice, State]]:
    """Yield each step's rows, with the state of the sequences that are running at that step."""
    for rows in steps:
        count = rows.stop - rows.start
        if count == len(state[0]):
            yield rows, state
        else:
            yield rows, [part[:count] for part in state]


class Sweep(Protocol):
    """One direction of one recurrent layer over a segment of time, with its backward pass."""

    def __init__(
        self, kind: str, weights: CellWeights, steps: Sequence[slice], compute: Compute
    ) -> None:
        """Prepare a sweep over `steps`, which are listed in the order in which they run."""

    def forward(self, x: Tensor, state: State, out: Tensor, keep: bool) -> None:
        """Advance `state` in place, and write each row's h to `out`. `backward` needs `keep`."""

    def replay(self, x: Tensor, state: State, out: Tensor) -> None:
        """Do the same as `forward` with `keep`, given that `out` already holds the result."""

    def backward(self, out_grad: Tensor, state_grad: State, x_grad: Tensor, learn: bool) -> None:
        """Backpropagate `state_grad` in place, and add the input's gradient to `x_grad`.

        With `learn`, also add to the gradients of the weights.
        """


class ArenaSweep:
    """A sweep on any device, with every tensor in the arena."""

    def __init__(
        self, kind: str, weights: CellWeights, steps: Sequence[slice], compute: Compute
    ) -> None:
        self._kind = kind
        self._weights = weights
        self._steps = steps
        self._compute = compute

    def forward(self, x: Tensor, state: State, out: Tensor, keep: bool) -> None:
        self._cell = CELLS[self._kind](self._weights, x, self._compute)
        for rows, part in running(self._steps, state):
            self._cell.step(rows, part, out[rows])

    def replay(self, x: Tensor, state: State, out: Tensor) -> None:
        self._cell = CELLS[self._kind](self._weights, x, self._compute)
        self._cell.replay(list(running(self._steps, state)), out)

    def backward(self, out_grad: Tensor, state_grad: State, x_grad: Tensor, learn: bool) -> None:
        with self._compute.arena.frame():
            self._cell.begin_backward()
            for rows, part in running(self._steps[::-1], state_grad):
                part[0].add_(out_grad[rows])
                self._cell.step_backward(rows, part)
        if learn:
            self._cell.add_weight_grads()
        self._cell.add_input_grad(x_grad)
