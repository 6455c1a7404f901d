"""Which steps of a loop to store and which to compute again. Plain arithmetic.

A *state* is what one step hands to the next. A step's *tape* is all that its backward pass needs,
and is larger. Memory is shared between stored states and the tapes of consecutive steps, as in
Gruslys et al. (2016). Let N(r, s) be the most steps that can be reversed with room for s more
states, if none is run more than r times before it is taped. Then

    N(0, s) = the tapes that fit in that room
    N(r, s) = N(r − 1, s) + N(r, s − 1)

since one pass over a left part leads to a state, which is held while the right part is reversed.
r = 0 keeps everything, r = 1 is one level of segments, and from there on it is the binomial
schedule of Griewank and Walther's Revolve (2000).
"""

from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple


class Leg(NamedTuple):
    """Run from a stored state, taping the last steps, and then reverse those."""

    start: int  # the latest stored state; any later one is no longer needed
    stores: list[int]  # store the state that enters each of these steps
    saved: range


def fewest_states(steps: int) -> int:
    """With so many, no step is run more than about log₂(steps) times."""
    return (steps - 1).bit_length()


class Schedule:
    def __init__(self, steps: int, spare_bytes: int, state_bytes: int, graph_bytes: int) -> None:
        """`spare_bytes` is the memory left once the first state and one tape have their room."""
        self._steps = steps
        slots = min(spare_bytes // max(1, state_bytes), steps)
        graphs = [
            min(steps, 1 + (spare_bytes - stored * state_bytes) // max(1, graph_bytes))
            for stored in range(slots, -1, -1)
        ]
        # `_reach[r][s + 1]` is N(r, s). With no slot left, each pass ends in one more tape.
        self._reach = [[graphs[0], *graphs]]
        while slots and self._reach[-1][-1] < steps:
            row = accumulate([graphs[0], *self._reach[-1][1:]])
            self._reach.append([min(steps, reach) for reach in row])

    def legs(self) -> Iterator[Leg]:
        """The first leg is the forward pass. Together they reverse every step, last to first."""
        graphs, stored, end = self._reach[0], [0], self._steps
        while end:
            start, stores = stored[-1], []
            while self._worth_storing(end - stored[-1], room := len(graphs) - len(stored)):
                stored.append(stored[-1] + self._left_part(end - stored[-1], room))
                stores.append(stored[-1])
            first = max(stored[-1], end - graphs[room])
            yield Leg(start, stores, range(first, end))
            end = first
            if end == stored[-1]:
                stored.pop()

    def _worth_storing(self, steps: int, room: int) -> bool:
        """Not if the steps fit one tape; nor two, where a state would make the last one shorter."""
        graphs = self._reach[0]
        return room > 1 and steps > graphs[room] * (1 + (graphs[room - 1] < graphs[room]))

    def _left_part(self, steps: int, room: int) -> int:
        """As many steps as r − 1 passes can reverse, while the right part keeps its fair share."""
        low, high = 0, len(self._reach) - 1  # find the least r with N(r, s) ≥ steps
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if self._reach[middle][room] >= steps else (middle, high)
        fewer = self._reach[low]
        return min(fewer[room], steps - fewer[room - 1])
