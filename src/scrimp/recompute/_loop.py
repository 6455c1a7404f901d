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

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass
class _State:
    """A checkpoint: all that a step starts from."""

    carry: list[Tensor]
    random: list[Tensor]
    effects: Values


class Loop:
    """One call of `scan`. The carry and context rows are sorted; xs keeps the caller's order."""

    def __init__(self, step: Step, rows: Rows, device: Device, inputs: list[list[Tensor]]) -> None:
        self.step, self.rows, self.device = step, rows, device
        self.carry, self.xs, self.context = inputs
        self.effects = step.captures.effects
        self._states = {0: _State(self.carry, device.random_state(), self.effects.values())}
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
        rows, final, ys = self.rows, list(self.carry), list[Tensor]()

        def collect(time: int, graph: Graph) -> None:
            if not time:
                batch = (len(self.xs[0]), *self.xs[0].shape[1:2]) if rows.ragged else None
                for y in graph.y:
                    shape = (*batch, *y.shape[1:]) if batch else (rows.steps, *y.shape)
                    ys.append(y.new_zeros(shape))
            for sequence, y in zip(ys, graph.y, strict=True):
                rows.put(sequence, time, y.detach())
            if time == rows.steps - 1 or rows.running(time + 1) != rows.running(time):
                for place, latest in enumerate(t.detach() for t in graph.carry):
                    finished = [final[place].detach()[len(latest) :]] if rows.ragged else []
                    final[place] = torch.cat([latest, *finished]) if finished else latest.clone()
            if schedule:
                _add_checksum(self._checksum, graph)

        leg = next(schedule.legs()) if schedule else Leg(0, [], range(rows.steps, rows.steps))
        self._graphs = self._run_leg(leg, collect)
        return final, ys

    def backward(self, schedule: Schedule, carry_grads: Grads, y_grads: Grads) -> Grads:
        """Return the gradients of the carry, the xs, the context and the captured tensors."""
        rows, captures = self.rows, self.step.captures
        totals = _Totals(self, carry_grads)
        checksum = self._zero()
        random = self.device.random_state()
        effects = self.effects.values()
        try:
            for leg in schedule.legs():
                graphs, self._graphs = self._graphs or self._run_leg(leg, lambda *_: None), []
                if len(captures.originals) != len(totals.captured):
                    raise _not_repeatable()
                for time in reversed(leg.saved):
                    _add_checksum(checksum, graphs[-1])
                    carried = [g if g is None else rows.trim(g, time) for g in totals.carry]
                    given = [g if g is None else rows.at(g, time) for g in y_grads]
                    totals.add(time, *self.step.reverse(graphs.pop(), carried, given))
                if leg.saved.start:
                    self._states.pop(leg.saved.start, None)
        finally:
            self.device.set_random_state(random)
            self.effects.restore(effects)
        if not torch.equal(checksum, self._checksum):  # the only host-device synchronisation
            raise _not_repeatable()
        return [*totals.carry, *totals.xs, *totals.context, *totals.captured]

    def _run_leg(self, leg: Leg, visit: Callable[[int, Graph], None]) -> list[Graph]:
        """Run the steps of `leg`, calling `visit` on each. Return the graphs that it saves."""
        state, stores, graphs = self._states[leg.start], set(leg.stores), []
        carry, random = state.carry, state.random
        self.device.set_random_state(random)
        self.effects.restore(state.effects)
        for time in range(leg.start, leg.saved.stop):
            if time in stores:
                now = self.device.random_state()
                random = random if all(map(torch.equal, random, now)) else now
                self._states[time] = _State(carry, random, self.effects.values())
            graph = self.run_step(time, carry)
            visit(time, graph)
            carry = [tensor.detach() for tensor in graph.carry]
            if time in leg.saved:
                graphs.append(graph)
            del graph  # otherwise it would stay alive during the next step
        return graphs

    def _zero(self) -> Tensor:
        return torch.zeros((), dtype=torch.int64, device=self.device.torch)


class _Totals:
    """A buffer for each gradient, so that a step can be freed once it has added to them."""

    def __init__(self, loop: Loop, carry_grads: Grads) -> None:
        self._loop = loop
        self.carry = list(carry_grads)
        self.xs: Grads = [None] * len(loop.xs)
        self.context: Grads = [None] * len(loop.context)
        self.captured: Grads = [None] * len(loop.step.captures.originals)

    def add(self, time: int, input_grads: Grads, captured_grads: Grads) -> None:
        loop, rows, grads = self._loop, self._loop.rows, iter(input_grads)
        for place, (like, grad) in enumerate(zip(loop.carry, grads, strict=False)):
            later = self.carry[place]
            if rows.ragged and (grad is not None or later is not None):
                # A finished row's gradient passes back unchanged until that row's last step.
                merged = (
                    torch.zeros_like(like) if later is None else later.to(like.dtype, copy=True)
                )
                merged[rows.running(time)] = 0 if grad is None else grad
                grad = merged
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


def _buffer(totals: Grads, place: int, like: Tensor) -> Tensor:
    """Return `totals[place]`, first creating it as zeros if it is None."""
    if (total := totals[place]) is None:
        total = totals[place] = torch.zeros_like(like)
    return total


def _add_checksum(checksum: Tensor, graph: Graph) -> None:
    """Add the bits of a step's outputs to `checksum`, to detect a recomputation that differs.

    Integer sums wrap around exactly, so the order of the steps does not matter.
    """
    for tensor in (*graph.carry, *graph.y):
        values = torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()
        word = _WORDS[values.element_size()]
        checksum += values.view(word).sum(dtype=word)


def _not_repeatable() -> InputError:
    return InputError(
        "The step function gave another result when it was recomputed, so its gradient would be "
        "wrong. It must depend only on its arguments, on tensors, and on torch's global random "
        "generator: move counters and other state into the carry."
    )
