"""Two ways through the segments of a long sequence, each storing only states between them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from scrimp.nn._rnn_network import Key, Network, States
from scrimp.ops._compute import Compute
from scrimp.recompute._schedule import Leg, Schedule


@dataclass(frozen=True)
class Part:
    """Some cells of a network, with the sequences that they read and write."""

    network: Network
    keys: Sequence[Key]
    segments: Sequence[slice]  # earliest first
    source: Tensor
    result: Tensor | None  # the output, if backward may rely on it

    def run(self, index: int, states: States, compute: Compute, out: Tensor | None) -> None:
        timeline, span = self.network.timeline, self.segments[index]
        keys = [key for key in self.keys if key in states]
        with compute.arena.frame():
            x = timeline.load(self.source, span, compute)
            y, _ = self.network.run(keys, x, span, states, compute, keep=False)
            if out is not None:
                part = timeline.part(out, span)
                part.copy_(y.view(part.shape))

    def reverse(
        self,
        index: int,
        states: States,
        compute: Compute,
        grads: tuple[Tensor, States, Tensor | None],
        learn: bool = True,
    ) -> None:
        """`grads` are of the output, of the states (taken back in place) and of the source."""
        timeline, span = self.network.timeline, self.segments[index]
        out_grad, state_grads, source_grad = grads
        with compute.arena.frame():
            x = timeline.load(self.source, span, compute)
            known = None if self.result is None else timeline.part(self.result, span)
            _, backward = self.network.run(self.keys, x, span, states, compute, True, known)
            x_grad = backward(timeline.load(out_grad, span, compute), state_grads, learn)
            if learn and source_grad is not None:
                part = timeline.part(source_grad, span)
                part += x_grad.view(part.shape)


class Pass(Protocol):
    def forward(self, out: Tensor, compute: Compute) -> States:
        """Write the output, and return the last states."""

    def backward(
        self, out_grad: Tensor, last_grads: States, source_grad: Tensor | None, compute: Compute
    ) -> States:
        """Add to the source's and the weights' gradients, and return the first states'."""


def _copy(states: States, keys: Sequence[Key]) -> States:
    return {key: [part.clone() for part in states[key]] for key in keys}


def _shelf(like: States, keys: Sequence[Key], count: int) -> list[States]:
    """Room for `count` zero states, in one go: taken one by one they would fragment the heap."""
    blocks = {key: [part.new_zeros(count, *part.shape) for part in like[key]] for key in keys}
    return [{key: [block[i] for block in blocks[key]] for key in keys} for i in range(count)]


def _store(states: States, into: States) -> States:
    for key, state in states.items():
        for part, place in zip(state, into[key], strict=True):
            place.copy_(part)
    return into


class OneWay:
    """Layers that all run in one direction, on a binomial schedule of segments."""

    def __init__(self, part: Part, first: States, slots: int) -> None:
        self._part, count = part, len(part.segments)
        self._indices = range(count)[:: -1 if part.keys[0][1] else 1]
        self._schedule = Schedule(count, slots, state_bytes=1, graph_bytes=slots + 1)
        self._stored = {0: first}
        self._slots = _shelf(first, part.keys, slots)

    def forward(self, out: Tensor, compute: Compute) -> States:
        leg = next(self._schedule.legs())
        return self._advance(leg, len(self._indices), compute, out)

    def backward(
        self, out_grad: Tensor, last_grads: States, source_grad: Tensor | None, compute: Compute
    ) -> States:
        grads = _copy(last_grads, self._part.keys)
        for leg in self._schedule.legs():
            (place,) = leg.saved
            states = self._advance(leg, place, compute, None)
            self._part.reverse(
                self._indices[place], states, compute, (out_grad, grads, source_grad)
            )
            if place:
                self._stored.pop(place, None)
        return grads

    def _advance(self, leg: Leg, stop: int, compute: Compute, out: Tensor | None) -> States:
        start, stores = next(reversed(self._stored)), set(leg.stores)
        states = _copy(self._stored[start], self._part.keys)
        for place in range(start, stop):
            self._part.run(self._indices[place], states, compute, out)
            if place + 1 in stores:
                self._stored[place + 1] = _store(states, self._slots[len(self._stored) - 1])
        return states


class BothWays:
    """Stacked bidirectional layers, when even the outputs between them do not fit.

    A segment of all the layers can be computed from the states that enter it on both sides. Those
    are found by going to and fro: each trip makes one more layer's exact, and after one trip more
    than there are layers, all are. Gradients are found the same way from the top down.
    """

    def __init__(self, part: Part, first: States) -> None:
        self._part, self._layers = part, len(part.keys) // 2
        self._entering = self._table(first, edges=(0, -1))

    def forward(self, out: Tensor, compute: Compute) -> States:
        last: States = {}
        for trip in range(self._layers + 1):
            keys = [key for key in self._part.keys if key[0] <= trip]
            for index in self._indices(descending=trip % 2):
                states = _copy(self._entering[index], keys)
                self._part.run(index, states, compute, out if trip == self._layers else None)
                self._hand_on(states, trip % 2, self._entering, index + (1, -1)[trip % 2], last)
        return last

    def backward(
        self, out_grad: Tensor, last_grads: States, source_grad: Tensor | None, compute: Compute
    ) -> States:
        keys, leaving, first = self._part.keys, self._table(last_grads, edges=(-1, 0)), States()
        for trip in range(self._layers + 1):
            for index in self._indices(descending=1 - trip % 2):
                states, grads = _copy(self._entering[index], keys), _copy(leaving[index], keys)
                exact = trip == self._layers
                self._part.reverse(index, states, compute, (out_grad, grads, source_grad), exact)
                self._hand_on(grads, trip % 2, leaving, index - (1, -1)[trip % 2], first)
        return first

    def _indices(self, descending: int) -> range:
        return range(len(self._part.segments))[:: -1 if descending else 1]

    def _table(self, known: States, edges: tuple[int, int]) -> list[States]:
        """States for each segment: `known` at each direction's edge, and zero until found."""
        table = _shelf(known, self._part.keys, len(self._part.segments))
        for key in self._part.keys:
            table[edges[key[1]]][key] = known[key]
        return table

    @staticmethod
    def _hand_on(
        states: States, direction: int, table: list[States], index: int, beyond: States
    ) -> None:
        ours = {key: state for key, state in states.items() if key[1] == direction}
        if 0 <= index < len(table):
            _store(ours, table[index])
        else:
            beyond.update(ours)
