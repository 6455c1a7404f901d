"""Incremental decoding for scrimp's own Transformer, with every tensor in an arena.

Shapes: L layers, B sentences, H heads, K hypotheses per sentence, S padded source length, d head
size.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from scrimp.models._network import Attention, FeedForward
from scrimp.models.transformer._cache import FixedCache
from scrimp.models.transformer._decoding import Decoding
from scrimp.models.transformer._model import Transformer
from scrimp.ops._attention import probabilities
from scrimp.ops._compute import Compute
from scrimp.ops._geometry import padded_width
from scrimp.text._tokenizer import Ids


class ArenaDecoding(Decoding[FixedCache]):
    """A beam search of at most `steps` steps. Its rows are padded to whole tiles."""

    def __init__(
        self, model: Transformer, sources: list[Ids], beam: int, steps: int, compute: Compute
    ) -> None:
        decoder = model.spec.network.decoder
        arena = compute.arena
        self._model = model
        self._compute = compute
        self._blocks = {block.name: block for block in model.decoder.blocks}

        slots = padded_width(max(map(len, sources)))
        shape = len(decoder.layers), 2, len(sources), decoder.heads, slots, decoder.head_size
        source_cache = arena.take(*shape)
        with arena.frame():
            encoded = model.encode(sources, compute)
            for layer, cached in zip(decoder.layers, source_cache, strict=True):
                assert layer.cross_attention is not None
                (memory,) = layer.cross_attention.memory
                with arena.frame():
                    keys_values = compute.linear(encoded.states, model.weights[memory.weight])
                    cached.flatten(1, 2).copy_(encoded.packing.pad(keys_values, 2))
        # The targets' keys and values take the room in which the encoder worked.
        cache = FixedCache(source_cache, encoded.packing.key_bias, beam, steps, arena)
        super().__init__(decoder, cache)

    @property
    def _hypotheses(self) -> int:
        return self._cache.sentences * self._cache.beam

    def _embed(self, tokens: Tensor, position: int) -> Tensor:
        padding = self._compute.tiling.pad(len(tokens)) - len(tokens)
        column = F.pad(tokens, (0, padding))
        return self._model.decoder.embed(column, torch.full_like(column, position), self._compute)

    def _self_attention(self, block: Attention, x: Tensor, cached: Tensor, bias: Tensor) -> Tensor:
        with self._compute.arena.frame():
            projections = self._by_head(self._project(block, x))
            self._cache.newest(cached).copy_(projections[1:])
            return self._add_output(block, x, self._attend(projections[0], cached, bias, len(x)))

    def _cross_attention(self, block: Attention, x: Tensor, cached: Tensor, bias: Tensor) -> Tensor:
        with self._compute.arena.frame():
            queries = self._by_head(self._project(block, x))[0]
            return self._add_output(block, x, self._attend(queries, cached, bias, len(x)))

    def _feed_forward(self, block: FeedForward, x: Tensor) -> Tensor:
        with self._compute.arena.frame():
            return self._add_output(block, x, self._project(block, x).relu_())

    def _classify(self, x: Tensor) -> Tensor:
        hidden = self._model.decoder.norm.forward(x, self._compute)
        return self._model.log_probabilities(hidden, self._hypotheses, self._compute)

    def _project(self, block: Attention | FeedForward, x: Tensor) -> Tensor:
        return self._blocks[block.name].project(x, self._compute)

    def _add_output(self, block: Attention | FeedForward, x: Tensor, features: Tensor) -> Tensor:
        compute = self._compute
        return x.add_(compute.mixable(compute.linear(features, self._blocks[block.name].output)))

    def _by_head(self, projected: Tensor) -> Tensor:
        """View the rows of the live hypotheses as (projections, B, H, K, d)."""
        cache = self._cache
        shape = cache.sentences, cache.beam, -1, self._decoder.heads, self._decoder.head_size
        return projected[: self._hypotheses].view(shape).permute(2, 0, 3, 1, 4)

    def _attend(self, queries: Tensor, cached: Tensor, bias: Tensor, rows: int) -> Tensor:
        """Return the attention of `queries`, (B, H, K, d), padded with zeros to `rows` rows."""
        arena = self._compute.arena
        sentences, heads, beam, size = queries.shape
        live = sentences * beam
        q = arena.take(*queries.shape).copy_(queries).flatten(0, 1)
        k, v = cached.flatten(1, 2)
        weights = probabilities(q, k.mT, bias, arena.take(*q.shape[:2], k.shape[1]))
        mixed = arena.take(*q.shape).baddbmm_(weights, v, beta=0).view(queries.shape)
        out = self._compute.take(rows, heads * size)
        out[:live].view(sentences, beam, heads, size).copy_(mixed.transpose(1, 2))
        if live < rows:
            out[live:].zero_()
        return out
