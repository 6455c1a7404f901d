"""Two ways to run a long sequence in segments, storing only the states between segments."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from scrimp.nn._rnn_network import Key, Network, States
from scrimp.ops._compute import Compute
from scrimp.recompute._schedule import Leg, Schedule

_STEP = (1, -1)  # from one segment to the next, in each direction


class Grads(NamedTuple):
    """The gradients of a pass's output, of its states and of its source."""

    out: Tensor
    states: States
    source: Tensor | None


@dataclass(frozen=True)
class Part:
    """Some cells of a network, with the sequences that they read and write."""

    network: Network
    keys: Sequence[Key]
    segments: Sequence[slice]  # earliest first
    source: Tensor
    result: Tensor | None  # the output, if the backward pass may reuse it

    def run(self, index: int, states: States, compute: Compute, out: Tensor | None) -> None:
        """Advance `states` over segment `index`, saving no activations. Write to `out` if given."""
        timeline = self.network.timeline
        span = self.segments[index]
        with compute.arena.frame():
            x = timeline.load(self.source, span, compute)
            y, _ = self.network.run(x, span, states, compute, keep=False)
            if out is not None:
                part = timeline.part(out, span)
                part.copy_(y.view(part.shape))

    def reverse(
        self, index: int, states: States, compute: Compute, grads: Grads, learn: bool = True
    ) -> None:
        """Recompute segment `index` from `states`, and backpropagate through it.

        The state gradients are updated in place. Only with `learn` are the gradients of the source
        and of the weights accumulated.
        """
        timeline = self.network.timeline
        span = self.segments[index]
        with compute.arena.frame():
            x = timeline.load(self.source, span, compute)
            known = None if self.result is None else timeline.part(self.result, span)
            _, backward = self.network.run(x, span, states, compute, keep=True, known=known)
            x_grad = backward(timeline.load(grads.out, span, compute), grads.states, learn)
            if learn and grads.source is not None:
                part = timeline.part(grads.source, span)
                part += x_grad.view(part.shape)

    def indices(self, direction: int) -> range:
        """Return the segments' indices, in the order in which a direction meets them."""
        return range(len(self.segments))[:: _STEP[direction]]


def _copy(states: States, keys: Sequence[Key]) -> States:
    return {key: [part.clone() for part in states[key]] for key in keys}


def _allocate_states(like: States, keys: Sequence[Key], count: int) -> list[States]:
    """Allocate `count` zero states at once, since separate allocations would fragment the heap."""
    blocks = {key: [part.new_zeros(count, *part.shape) for part in like[key]] for key in keys}
    return [{key: [block[i] for block in blocks[key]] for key in keys} for i in range(count)]


def _store(states: States, into: States) -> States:
    for key, state in states.items():
        for part, place in zip(state, into[key], strict=True):
            place.copy_(part)
    return into


class OneWay:
    """A pass of layers that all run in one direction, with binomial checkpointing of segments."""

    def __init__(self, part: Part, first: States, slots: int) -> None:
        _, direction = part.keys[0]
        self._part = part
        self._indices = part.indices(direction)
        # The arena holds one segment's activations. A graph that costs more than all the slots
        # keeps the schedule from saving a second.
        self._schedule = Schedule(len(part.segments), slots, state_bytes=1, graph_bytes=slots + 1)
        self._stored = {0: first}  # by the place in `_indices` that each enters
        self._slots = _allocate_states(first, part.keys, slots)

    def forward(self, out: Tensor, compute: Compute) -> States:
        """Write the output to `out`, and return the final states."""
        leg = next(self._schedule.legs())
        return self._advance(leg, len(self._indices), compute, out)

    def backward(self, given: Grads, compute: Compute) -> States:
        """Accumulate the source and weight gradients. Return the initial states' gradients."""
        grads = given._replace(states=_copy(given.states, self._part.keys))
        for leg in self._schedule.legs():
            (place,) = leg.saved
            states = self._advance(leg, place, compute, None)
            self._part.reverse(self._indices[place], states, compute, grads)
            if place:
                self._stored.pop(place, None)
        return grads.states

    def _advance(self, leg: Leg, stop: int, compute: Compute, out: Tensor | None) -> States:
        """Run from the latest stored state to segment `stop`, storing the states `leg` names."""
        start = next(reversed(self._stored))
        stores = set(leg.stores)
        states = _copy(self._stored[start], self._part.keys)
        for place in range(start, stop):
            self._part.run(self._indices[place], states, compute, out)
            if place + 1 in stores:
                slot = self._slots[len(self._stored) - 1]  # the initial states take none
                self._stored[place + 1] = _store(states, slot)
        return states


class BothWays:
    """A pass of stacked bidirectional layers, for when the outputs between layers do not fit.

    All the layers of a segment can be computed from the states that enter it from both sides. These
    states are found by trips over the sequence in alternating directions. Each trip makes the
    states of one more layer exact, and all are exact after `layers + 1` trips. The state gradients
    are found in the same way, from the top layer down.
    """

    def __init__(self, part: Part, first: States) -> None:
        self._part = part
        self._layers = len(part.keys) // 2
        self._entering = self._per_segment(first, edges=(0, -1))

    def forward(self, out: Tensor, compute: Compute) -> States:
        """Write the output to `out`, and return the final states."""
        last: States = {}
        for trip in range(self._layers + 1):
            direction = trip % 2
            is_exact = trip == self._layers
            keys = [(layer, way) for layer, way in self._part.keys if layer <= trip]
            for index in self._part.indices(direction):
                states = _copy(self._entering[index], keys)
                self._part.run(index, states, compute, out if is_exact else None)
                self._pass_on(states, direction, self._entering, index + _STEP[direction], last)
        return last

    def backward(self, given: Grads, compute: Compute) -> States:
        """Accumulate the source and weight gradients. Return the initial states' gradients."""
        keys = self._part.keys
        leaving = self._per_segment(given.states, edges=(-1, 0))
        first: States = {}
        for trip in range(self._layers + 1):
            direction = trip % 2  # of the cells, whose gradients flow the other way
            is_exact = trip == self._layers
            for index in reversed(self._part.indices(direction)):
                states = _copy(self._entering[index], keys)
                grads = _copy(leaving[index], keys)
                self._part.reverse(index, states, compute, given._replace(states=grads), is_exact)
                self._pass_on(grads, direction, leaving, index - _STEP[direction], first)
        return first

    def _per_segment(self, known: States, edges: tuple[int, int]) -> list[States]:
        """Return states for each segment: `known` at each direction's edge, and zero elsewhere."""
        boundaries = _allocate_states(known, self._part.keys, len(self._part.segments))
        for key in self._part.keys:
            _, direction = key
            edge = boundaries[edges[direction]]
            edge[key] = known[key]
        return boundaries

    @staticmethod
    def _pass_on(
        states: States, direction: int, boundaries: list[States], index: int, beyond: States
    ) -> None:
        """Store one direction's states for segment `index`, or in `beyond` if there is none."""
        ours = {key: state for key, state in states.items() if key[1] == direction}
        if 0 <= index < len(boundaries):
            _store(ours, boundaries[index])
        else:
            beyond.update(ours)
