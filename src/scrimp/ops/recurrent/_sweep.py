"""One direction of one recurrent layer, over a segment of time.

Rows are packed by time step, longest sequence first, as in a `PackedSequence`. A state holds the
whole batch; a step touches only its first rows. So a finished sequence keeps its last state, and
in reverse a sequence that has not begun keeps its first.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Protocol

from torch import Tensor

from scrimp.ops._compute import Compute
from scrimp.ops.recurrent._cells import CELLS, CellWeights, State


def step_rows(sizes: Sequence[int]) -> list[slice]:
    """The rows of each step, given how many sequences each has."""
    return [slice(*bounds) for bounds in pairwise(accumulate(sizes, initial=0))]


def running(steps: Sequence[slice], state: State) -> Iterator[tuple[slice, State]]:
    """Each step's rows, with the part of the state that is running then."""
    for rows in steps:
        count = rows.stop - rows.start
        yield rows, state if count == len(state[0]) else [part[:count] for part in state]


class Sweep(Protocol):
    def __init__(
        self, kind: str, weights: CellWeights, steps: Sequence[slice], compute: Compute
    ) -> None:
        """`steps` are in the order in which they run."""

    def forward(self, x: Tensor, state: State, out: Tensor, keep: bool) -> None:
        """Advance `state` in place, and write each row's h to `out`. `keep` allows backward."""

    def replay(self, x: Tensor, state: State, out: Tensor) -> None:
        """`forward` with `keep`, when `out` already holds the result."""

    def backward(self, out_grad: Tensor, state_grad: State, x_grad: Tensor, learn: bool) -> None:
        """Take `state_grad` back in place. Add to `x_grad` and, to `learn`, to the weights'."""


class ArenaSweep:
    """A sweep on any device, with every tensor on the stack."""

    def __init__(
        self, kind: str, weights: CellWeights, steps: Sequence[slice], compute: Compute
    ) -> None:
        self._kind, self._weights, self._steps, self._compute = kind, weights, steps, compute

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
