"""Running a step function on a checkpointing schedule, forward and backward."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from scrimp.errors import InputError
from scrimp.memory._devices import Device
from scrimp.recompute._effects import Values
from scrimp.recompute._rows import Rows
from scrimp.recompute._schedule import Leg, Schedule
from scrimp.recompute._step import Grads, Graph, Step

# The integer type as which a checksum reads elements of each size.
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_Visit = Callable[[int, Graph], None]  # takes a step's number and its graph


@dataclass
class _State:
    """A checkpoint: all that a step starts from."""

    carry: list[Tensor]
    random: list[Tensor]
    effects: Values


class Loop:
    """One call of `scan`. The carry and context rows are sorted; xs keeps the caller's order."""

    def __init__(
        self,
        step: Step,
        rows: Rows,
        device: Device,
        carry: list[Tensor],
        xs: list[Tensor],
        context: list[Tensor],
    ) -> None:
        self.step = step
        self.rows = rows
        self.device = device
        self.carry = carry
        self.xs = xs
        self.context = context
        self.effects = step.captures.effects
        # The checkpoints, by the step that starts from each.
        self._states = {0: _State(carry, device.random_state(), self.effects.values())}
        self._graphs: list[Graph] = []  # the first leg's graphs, held from forward to backward
        self._checksum = self._zero()

    def run_step(self, time: int, carry: list[Tensor]) -> Graph:
        """Run step `time` on the rows that are still running."""
        rows = self.rows
        with torch.enable_grad():  # so that the slices inherit `requires_grad`
            x = [rows.at(sequence, time) for sequence in self.xs]
            context = [rows.trim(tensor, time) for tensor in self.context]
        return self.step.run([rows.trim(tensor, time) for tensor in carry], x, context)

    def forward(self, schedule: Schedule | None) -> tuple[list[Tensor], list[Tensor]]:
        """Return each row's final carry, and the ys. With no schedule, store nothing."""
        outputs = _Outputs(self)

        def collect(time: int, graph: Graph) -> None:
            outputs.add(time, graph)
            if schedule:
                _add_checksum(self._checksum, graph)

        if schedule:
            leg = next(schedule.legs())
        else:
            end = self.rows.steps
            leg = Leg(start=0, stores=[], saved=range(end, end))
        self._graphs = self._run_leg(leg, collect)
        return outputs.carry, outputs.ys

    def backward(self, schedule: Schedule, carry_grads: Grads, y_grads: Grads) -> Grads:
        """Return the gradients of the carry, the xs, the context and the captured tensors."""
        totals = _Totals(self, carry_grads)
        checksum = self._zero()
        random = self.device.random_state()
        effects = self.effects.values()
        try:
            for leg in schedule.legs():
                graphs = self._graphs_of(leg)
                has_captured_more = len(self.step.captures.originals) != len(totals.captured)
                if has_captured_more:
                    raise _not_repeatable()
                for time in reversed(leg.saved):
                    _add_checksum(checksum, graphs[-1])
                    self._reverse_last(time, graphs, totals, y_grads)
                if leg.saved.start:  # the initial state stays, for another backward pass
                    self._states.pop(leg.saved.start, None)
        finally:
            self.device.set_random_state(random)
            self.effects.restore(effects)
        if not torch.equal(checksum, self._checksum):  # the only host-device synchronisation
            raise _not_repeatable()
        return [*totals.carry, *totals.xs, *totals.context, *totals.captured]

    def _graphs_of(self, leg: Leg) -> list[Graph]:
        """Take the graphs that the forward pass has left, or else recompute the leg's."""
        graphs = self._graphs
        self._graphs = []
        if graphs:
            return graphs
        return self._run_leg(leg, lambda time, graph: None)

    def _reverse_last(
        self, time: int, graphs: list[Graph], totals: "_Totals", y_grads: Grads
    ) -> None:
        """Backpropagate step `time`, whose graph is the last of `graphs`, and take that off."""
        rows = self.rows
        carried = [None if grad is None else rows.trim(grad, time) for grad in totals.carry]
        given = [None if grad is None else rows.at(grad, time) for grad in y_grads]
        # The graph gets no name, so that it is freed before the totals allocate.
        input_grads, captured_grads = self.step.reverse(graphs.pop(), carried, given)
        totals.add(time, input_grads, captured_grads)

    def _run_leg(self, leg: Leg, visit: _Visit) -> list[Graph]:
        """Run the steps of `leg`, calling `visit` on each. Return the graphs that it saves."""
        state = self._states[leg.start]
        carry = state.carry
        random = state.random
        self.device.set_random_state(random)
        self.effects.restore(state.effects)
        stores = set(leg.stores)
        graphs = []
        for time in range(leg.start, leg.saved.stop):
            if time in stores:
                random = self._random_state(sharing=random)
                self._states[time] = _State(carry, random, self.effects.values())
            graph = self.run_step(time, carry)
            visit(time, graph)
            carry = [tensor.detach() for tensor in graph.carry]
            if time in leg.saved:
                graphs.append(graph)
            del graph  # otherwise it would stay alive during the next step
        return graphs

    def _random_state(self, sharing: list[Tensor]) -> list[Tensor]:
        """Return the random state. If no step draws, all checkpoints share one copy of it."""
        now = self.device.random_state()
        if all(map(torch.equal, sharing, now)):
            return sharing
        return now

    def _zero(self) -> Tensor:
        return torch.zeros((), dtype=torch.int64, device=self.device.torch)


class _Outputs:
    """The final carry and the ys, filled in as the steps run."""

    def __init__(self, loop: Loop) -> None:
        self._rows = loop.rows
        self._time_and_batch = loop.xs[0].shape[:2]
        self.carry = list(loop.carry)
        self.ys: list[Tensor] = []

    def add(self, time: int, graph: Graph) -> None:
        rows = self._rows
        if time == 0:
            self.ys = [self._sequence_of(y) for y in graph.y]
        for sequence, y in zip(self.ys, graph.y, strict=True):
            rows.put(sequence, time, y.detach())
        is_some_rows_last = time == rows.steps - 1 or rows.running(time + 1) != rows.running(time)
        if is_some_rows_last:
            for place, latest in enumerate(graph.carry):
                self._keep(place, latest.detach())

    def _sequence_of(self, y: Tensor) -> Tensor:
        """Return zeros for every step's y. With lengths, the first step may lack some rows."""
        if self._rows.ragged:
            return y.new_zeros((*self._time_and_batch, *y.shape[1:]))
        return y.new_zeros((self._rows.steps, *y.shape))

    def _keep(self, place: int, latest: Tensor) -> None:
        if self._rows.ragged:
            finished = self.carry[place].detach()[len(latest) :]
            self.carry[place] = torch.cat([latest, finished])
        else:
            self.carry[place] = latest.clone()


class _Totals:
    """A buffer for each gradient, so that a step can be freed once it has added to them."""

    def __init__(self, loop: Loop, carry_grads: Grads) -> None:
        self._loop = loop
        self.carry = list(carry_grads)
        self.xs: Grads = [None] * len(loop.xs)
        self.context: Grads = [None] * len(loop.context)
        self.captured: Grads = [None] * len(loop.step.captures.originals)

    def add(self, time: int, input_grads: Grads, captured_grads: Grads) -> None:
        loop = self._loop
        rows = loop.rows
        grads = iter(input_grads)  # the carry's, then the xs', then the context's
        for place, (like, grad) in enumerate(zip(loop.carry, grads, strict=False)):
            if rows.ragged:
                grad = _merged(self.carry[place], grad, rows.running(time), like)
            self.carry[place] = grad
        for place, (like, grad) in enumerate(zip(loop.xs, grads, strict=False)):
            if grad is not None:
                rows.put(_buffer(self.xs, place, like), time, grad)
        for place, (like, grad) in enumerate(zip(loop.context, grads, strict=False)):
            if grad is not None:
                rows.trim(_buffer(self.context, place, like), time).add_(grad)
        originals = loop.step.captures.originals
        for place, (like, grad) in enumerate(zip(originals, captured_grads, strict=True)):
            if grad is not None:
                _buffer(self.captured, place, like).add_(grad)


def _merged(
    later: Tensor | None, grad: Tensor | None, running: slice, like: Tensor
) -> Tensor | None:
    """Return the gradient of every row's carry, given `grad` for the running rows.

    A finished row's gradient passes back from `later` unchanged, until that row's last step.
    """
    if later is not None:
        merged = later.to(like.dtype, copy=True)
    elif grad is not None:
        merged = torch.zeros_like(like)
    else:
        return None
    merged[running] = 0 if grad is None else grad
    return merged


def _buffer(totals: Grads, place: int, like: Tensor) -> Tensor:
    """Return `totals[place]`, first creating it as zeros if it is None."""
    total = totals[place]
    if total is None:
        total = torch.zeros_like(like)
        totals[place] = total
    return total


def _add_checksum(checksum: Tensor, graph: Graph) -> None:
    """Add the bits of a step's outputs to `checksum`, to detect a recomputation that differs.

    Integer sums wrap around exactly, so the order of the steps does not matter.
    """
    for tensor in (*graph.carry, *graph.y):
        values = tensor.detach()
        if values.is_complex():
            values = torch.view_as_real(values)
        word = _WORDS[values.element_size()]
        checksum += values.view(word).sum(dtype=word)


def _not_repeatable() -> InputError:
    return InputError(
        "The step function gave another result when it was recomputed, so its gradient would be "
        "wrong. It must depend only on its arguments, on tensors, and on torch's global random "
        "generator: move counters and other state into the carry."
    )
