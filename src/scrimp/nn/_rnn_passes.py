"""Two ways to run a long sequence in segments, storing only the states between segments."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from scrimp.nn._rnn_network import Key, Network, States
from scrimp.ops._compute import Compute
from scrimp.recompute._schedule import Leg, Schedule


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
        timeline, span = self.network.timeline, self.segments[index]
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
        timeline, span = self.network.timeline, self.segments[index]
        with compute.arena.frame():
            x = timeline.load(self.source, span, compute)
            known = None if self.result is None else timeline.part(self.result, span)
            _, backward = self.network.run(x, span, states, compute, True, known)
            x_grad = backward(timeline.load(grads.out, span, compute), grads.states, learn)
            if learn and grads.source is not None:
                part = timeline.part(grads.source, span)
                part += x_grad.view(part.shape)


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
        self._part, count = part, len(part.segments)
        self._indices = range(count)[:: -1 if part.keys[0][1] else 1]
        self._schedule = Schedule(count, slots, state_bytes=1, graph_bytes=slots + 1)
        self._stored = {0: first}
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
        start, stores = next(reversed(self._stored)), set(leg.stores)
        states = _copy(self._stored[start], self._part.keys)
        for place in range(start, stop):
            self._part.run(self._indices[place], states, compute, out)
            if place + 1 in stores:
                self._stored[place + 1] = _store(states, self._slots[len(self._stored) - 1])
        return states


class BothWays:
    """A pass of stacked bidirectional layers, for when the outputs between layers do not fit.

    All the layers of a segment can be computed from the states that enter it from both sides. These
    states are found by trips over the sequence in alternating directions. Each trip makes the
    states of one more layer exact, and all are exact after `layers + 1` trips. The state gradients
    are found in the same way, from the top layer down.
    """

    def __init__(self, part: Part, first: States) -> None:
        self._part, self._layers = part, len(part.keys) // 2
        self._entering = self._per_segment(first, edges=(0, -1))

    def forward(self, out: Tensor, compute: Compute) -> States:
        """Write the output to `out`, and return the final states."""
        last: States = {}
        for trip in range(self._layers + 1):
            keys = [key for key in self._part.keys if key[0] <= trip]
            for index in self._indices(descending=trip % 2):
                states = _copy(self._entering[index], keys)
                self._part.run(index, states, compute, out if trip == self._layers else None)
                self._pass_on(states, trip % 2, self._entering, index + (1, -1)[trip % 2], last)
        return last

    def backward(self, given: Grads, compute: Compute) -> States:
        """Accumulate the source and weight gradients. Return the initial states' gradients."""
        keys, leaving, first = self._part.keys, self._per_segment(given.states, (-1, 0)), States()
        for trip in range(self._layers + 1):
            for index in self._indices(descending=1 - trip % 2):
                states, grads = _copy(self._entering[index], keys), _copy(leaving[index], keys)
                exact = trip == self._layers
                self._part.reverse(index, states, compute, given._replace(states=grads), exact)
                self._pass_on(grads, trip % 2, leaving, index - (1, -1)[trip % 2], first)
        return first

    def _indices(self, descending: int) -> range:
        return range(len(self._part.segments))[:: -1 if descending else 1]

    def _per_segment(self, known: States, edges: tuple[int, int]) -> list[States]:
        """Return states for each segment: `known` at each direction's edge, and zero elsewhere."""
        boundaries = _allocate_states(known, self._part.keys, len(self._part.segments))
        for key in self._part.keys:
            boundaries[edges[key[1]]][key] = known[key]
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
