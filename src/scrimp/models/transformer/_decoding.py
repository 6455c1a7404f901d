"""Incremental decoding for any Transformer that a `Network` describes.

Shapes: B sentences, H heads, K hypotheses per sentence, d head size.
"""

from abc import ABC, abstractmethod
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from scrimp.models._network import Attention, FeedForward, Stack
from scrimp.models.transformer._cache import KeyValueCache

Cache = TypeVar("Cache", bound=KeyValueCache)


class Decoding(ABC, Generic[Cache]):
    """The decoder's state during a beam search over a batch of sentences.

    This class walks the layers and keeps the cache. A subclass has the arithmetic of each kind of
    block, because that depends on where memory comes from. scrimp's own model works in place in an
    arena, whose peak is known exactly. A pretrained model has to call its modules, which allocate.

    `x` has a row for each hypothesis. A block returns its residual sum, and may overwrite `x`.
    `cached`, (2, B, H, slots, d), has its keys and values, and `bias` is added to its scores.
    """

    def __init__(self, decoder: Stack, cache: Cache) -> None:
        self._decoder = decoder
        self._cache = cache

    def log_probabilities(self, tokens: Tensor) -> Tensor:
        """Decode each hypothesis's last token, (B, K). Return (B × K, classes)."""
        cache = self._cache
        x = self._embed(tokens.flatten(), cache.steps)
        cache.advance()
        target_bias = self._self_attention_bias()
        source_bias = cache.source_bias()
        for index, layer in enumerate(self._decoder.layers):
            assert layer.cross_attention is not None
            x = self._self_attention(layer.self_attention, x, cache.target(index), target_bias)
            x = self._cross_attention(layer.cross_attention, x, cache.source(index), source_bias)
            x = self._feed_forward(layer.feed_forward, x)
        return self._classify(x)

    def reorder(self, parents: Tensor) -> None:
        self._cache.reorder(parents)

    def keep(self, survivors: NDArray[np.intp]) -> None:
        self._cache.keep(survivors)

    def _self_attention_bias(self) -> Tensor:
        return self._cache.target_bias()

    @abstractmethod
    def _embed(self, tokens: Tensor, position: int) -> Tensor: ...

    @abstractmethod
    def _self_attention(self, block: Attention, x: Tensor, cached: Tensor, bias: Tensor) -> Tensor:
        """Write this step's keys and values to the newest slots of `cached`, and then attend."""

    @abstractmethod
    def _cross_attention(
        self, block: Attention, x: Tensor, cached: Tensor, bias: Tensor
    ) -> Tensor: ...

    @abstractmethod
    def _feed_forward(self, block: FeedForward, x: Tensor) -> Tensor: ...

    @abstractmethod
    def _classify(self, x: Tensor) -> Tensor:
        """Return the log-probabilities, given the last layer's output."""
