"""The keys and values that a Transformer's decoder keeps during a beam search.

Shapes: L layers, B sentences, H heads, K hypotheses per sentence, S source slots, d head size.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from scrimp.memory._arena import Arena
from scrimp.memory._devices import upload
from scrimp.models._network import Stack

Rows = NDArray[np.intp]


class KeyValueCache(ABC):
    """Each layer's keys and values, (2, B, H, slots, d), of the sources and of the targets.

    Step t adds K entries to a sentence's cache, one for each hypothesis, and they are never
    reordered. A hypothesis attends to all t × K entries through a mask that shows only its
    ancestors. Selecting the next beam then reorders that small mask, whereas the usual design
    copies the whole cache.
    """

    _sources: Tensor | list[Tensor]  # by layer
    _targets: Tensor | list[Tensor]

    def __init__(
        self, source_bias: Tensor, beam: int, steps: int, empty: Callable[..., Tensor]
    ) -> None:
        """`source_bias`, (B, 1, 1, S), is −inf at padding. `empty` allocates fp32 of a shape."""
        self.sentences = len(source_bias)  # that are still running
        self.beam = beam
        self.steps = 0  # that have been taken
        self._empty = empty
        self._source_bias = source_bias
        self._ancestry = empty(self.sentences, beam, steps * beam)
        self._only_itself = empty(beam, beam).fill_(-math.inf).fill_diagonal_(0)

    def advance(self) -> None:
        """Add a slot for each hypothesis, which every layer then has to fill."""
        self.steps += 1
        self._used_ancestry()[:, :, -self.beam :] = self._only_itself

    def source(self, layer: int) -> Tensor:
        return self._sources[layer][:, : self.sentences]

    def target(self, layer: int) -> Tensor:
        return self._targets[layer][:, : self.sentences, :, : self._used_slots]

    def newest(self, target: Tensor) -> Tensor:
        """Return this step's slots in one layer's `target`."""
        return target[:, :, :, -self.beam :]

    def source_bias(self) -> Tensor:
        return self._source_bias[: self.sentences]

    def target_bias(self) -> Tensor:
        """Return (B, 1, K, slots), which is −inf wherever a slot is not an ancestor's."""
        return self._ancestry[: self.sentences, None, :, : self._used_slots]

    def reorder(self, parents: Tensor) -> None:
        """Give each hypothesis the ancestors of its parent."""
        ancestry = self._used_ancestry()
        index = parents[:, :, None].expand_as(ancestry)
        ancestry.copy_(torch.gather(ancestry, 1, index, out=self._empty(*ancestry.shape)))

    def keep(self, survivors: Rows) -> None:
        """Move sentence `survivors[i]` to index i, and drop the others."""
        places = np.flatnonzero(survivors != np.arange(len(survivors)))
        if len(places):
            self._move(survivors[places], places)
        self.sentences = len(survivors)

    @abstractmethod
    def _move(self, origins: Rows, places: Rows) -> None:
        """Copy all that is kept of the sentences at `origins` to `places`."""

    @property
    def _used_slots(self) -> int:
        return self.steps * self.beam

    def _used_ancestry(self) -> Tensor:
        return self._ancestry[: self.sentences, :, : self._used_slots]


class FixedCache(KeyValueCache):
    """A cache with room for `steps` steps, which takes nothing from outside an arena."""

    _sources: Tensor  # (L, 2, B, H, S, d)
    _targets: Tensor

    def __init__(
        self, sources: Tensor, source_bias: Tensor, beam: int, steps: int, arena: Arena
    ) -> None:
        *outer, _, head_size = sources.shape
        self._arena = arena
        self._sources = sources
        self._targets = arena.take(*outer, steps * beam, head_size)
        super().__init__(source_bias, beam, steps, arena.take)

    def reorder(self, parents: Tensor) -> None:
        with self._arena.frame():
            super().reorder(parents)

    def _move(self, origins: Rows, places: Rows) -> None:
        # One sentence at a time needs no temporary.
        caches = self._sources, self._targets[..., : self._used_slots, :]
        masks = self._source_bias, self._used_ancestry()
        for origin, place in zip(origins.tolist(), places.tolist(), strict=True):
            for cache in caches:
                cache[:, :, place] = cache[:, :, origin]
            for mask in masks:
                mask[place] = mask[origin]


class GrowingCache(KeyValueCache):
    """A cache on the heap that starts with no room for any step.

    Each layer is a tensor of its own, so only one of them is there twice while the cache grows.
    """

    _sources: list[Tensor]
    _targets: list[Tensor]

    def __init__(self, decoder: Stack, source_bias: Tensor, beam: int) -> None:
        empty = partial(torch.empty, dtype=torch.float32, device=source_bias.device)
        super().__init__(source_bias, beam, 0, empty)
        self._decoder = decoder
        self._sources = [self._empty_layer(source_bias.shape[-1]) for _ in decoder.layers]
        self._targets = [self._empty_layer(0) for _ in decoder.layers]

    @property
    def is_full(self) -> bool:
        return self._used_slots == self._ancestry.shape[2]

    def grow(self, steps: int, after_each_layer: Callable[[], object]) -> None:
        """Make room for `steps` steps in all, and give up the room of finished sentences."""
        slots = steps * self.beam
        for layer in range(len(self._targets)):
            larger = self._empty_layer(slots)
            larger[:, :, :, : self._used_slots] = self.target(layer)
            self._targets[layer] = larger
            after_each_layer()
        self._ancestry = F.pad(self._used_ancestry(), (0, slots - self._used_slots))

    def _move(self, origins: Rows, places: Rows) -> None:
        origin, place = upload([origins, places], self._ancestry.device)
        targets = [self.target(layer) for layer in range(len(self._targets))]
        halves = [half for layer in self._sources + targets for half in layer]
        for part in (*halves, self._source_bias, self._ancestry):
            part.index_copy_(0, place, part.index_select(0, origin))

    def _empty_layer(self, slots: int) -> Tensor:
        return self._empty(2, self.sentences, self._decoder.heads, slots, self._decoder.head_size)
