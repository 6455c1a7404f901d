"""Choosing which steps of a loop to store and which to recompute. No tensors are involved.

A *state* is what one step passes to the next. A step's *graph* holds the saved activations that
its backward pass needs, and is larger. Memory is shared between stored states and the graphs of
consecutive steps, as in Gruslys et al. (2016). Let N(r, s) be the most steps that can be
backpropagated with room for s more states, if no step runs more than r times before the run that
saves its graph. Then

    N(0, s) = the number of graphs that fit in that room
    N(r, s) = N(r − 1, s) + N(r, s − 1)

since one pass over a left part leads to a state, which is held while the right part is
backpropagated. r = 0 saves everything, r = 1 is one level of checkpointed segments, and a larger r
gives the binomial schedule of Griewank and Walther's Revolve (2000).
"""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple


class Leg(NamedTuple):
    """A run from a stored state that saves the graphs of its last steps, to backpropagate them."""

    start: int  # the step of the latest stored state; later states are not needed again
    stores: list[int]  # store the state that enters each of these steps
    saved: range  # the steps whose activations are saved


def fewest_states(steps: int) -> int:
    """Return how many states to store so that no step runs more than about log₂(steps) times."""
    return (steps - 1).bit_length()


class Schedule:
    """A checkpointing schedule for a loop of `steps` steps.

    `spare_bytes` is the memory that is left after the initial state and one step's graph.
    """

    def __init__(self, steps: int, spare_bytes: int, state_bytes: int, graph_bytes: int) -> None:
        self._steps = steps
        slots = min(spare_bytes // max(1, state_bytes), steps)
        graphs = []  # that fit beside the stored states, from the most of those to none
        for stored in range(slots, -1, -1):
            room = spare_bytes - stored * state_bytes
            graphs.append(min(steps, 1 + room // max(1, graph_bytes)))
        # `_reach[r][s + 1]` is N(r, s). With no slot left, each pass saves another run of steps.
        self._reach = [[graphs[0], *graphs]]
        while slots and self._reach[-1][-1] < steps:
            row = accumulate([graphs[0], *self._reach[-1][1:]])
            self._reach.append([min(steps, reach) for reach in row])

    def legs(self) -> Iterator[Leg]:
        """Yield legs that backpropagate every step, last first. The first is the forward pass."""
        graphs = self._reach[0]
        stored = [0]  # the steps whose states are held
        end = self._steps  # all steps from this one on have been backpropagated
        while end:
            start = stored[-1]
            stores = []
            free = len(graphs) - len(stored)  # s + 1, as `_reach` is indexed
            while self._worth_storing(end - stored[-1], free):
                step = stored[-1] + self._left_part(end - stored[-1], free)
                stored.append(step)
                stores.append(step)
                free -= 1
            first = max(stored[-1], end - graphs[free])
            yield Leg(start, stores, range(first, end))
            end = first
            if end == stored[-1]:
                stored.pop()

    def _worth_storing(self, steps: int, free: int) -> bool:
        """Return whether to store another state within the next `steps` steps.

        It is not worth it if their graphs all fit at once, nor if they fit in two legs and the
        state would leave room for fewer graphs in the last leg.
        """
        graphs = self._reach[0]
        if free <= 1:
            return False
        displaces_a_graph = graphs[free - 1] < graphs[free]
        legs = 2 if displaces_a_graph else 1
        return steps > legs * graphs[free]

    def _left_part(self, steps: int, free: int) -> int:
        """Return how many steps to run before storing the next state.

        This is as many as r − 1 passes can backpropagate, but leaves at least N(r − 1, s − 1) steps
        for the right part.
        """
        most = len(self._reach) - 1  # find the least r with N(r, s) ≥ steps
        passes = bisect_left(self._reach, steps, lo=1, hi=most, key=lambda reach: reach[free])
        fewer = self._reach[passes - 1]
        return min(fewer[free], steps - fewer[free - 1])
