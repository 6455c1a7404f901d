"""Incremental decoding for the Transformer, with a key-value cache.

Shapes: L layers, B sentences, H heads, K hypotheses per sentence, S padded source length, d head
size.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from scrimp.models.transformer._model import Transformer
from scrimp.ops._attention import probabilities
from scrimp.ops._compute import Compute
from scrimp.ops._geometry import padded_width
from scrimp.text._tokenizer import Ids


class Decoding:
    """The decoder's state during a beam search over a batch of sentences.

    Step t adds K entries to a sentence's cache, one for each hypothesis, and they are never
    reordered. A hypothesis attends to all t × K entries through a mask that shows only its
    ancestors. Selecting the next beam then reorders that small mask, whereas the usual design
    copies the whole cache.
    """

    def __init__(
        self, model: Transformer, sources: list[Ids], beam: int, steps: int, compute: Compute
    ) -> None:
        spec, arena = model.spec, compute.arena
        self._model, self.compute = model, compute
        self._sentences, self._beam, self._heads = len(sources), beam, spec.heads
        self._step = 0

        slots = padded_width(max(map(len, sources)))
        outer, size = (spec.decoder_layers, 2, len(sources), spec.heads), spec.dim // spec.heads
        self._source_cache = arena.take(*outer, slots, size)  # (L, 2, B, H, S, d)
        with arena.frame():
            encoded = model.encode(sources, compute)
            self._source_bias = encoded.packing.key_bias
            for layer, cache in enumerate(self._source_cache):
                with arena.frame():
                    weight = model.layers[f"decoder.{layer}.cross_attention.memory"]
                    keys_values = compute.linear(encoded.states, weight)
                    cache.flatten(1, 2).copy_(encoded.packing.pad(keys_values, 2))
        self._target_cache = arena.take(*outer, steps * beam, size)  # memory peaks here
        self._ancestry = arena.take(len(sources), beam, steps * beam)
        self._only_itself = arena.take(beam, beam).fill_(-math.inf).fill_diagonal_(0)
        self._cached: dict[str, tuple[Tensor, Tensor]] = {}  # each block's cache and mask

    def log_probabilities(self, tokens: Tensor) -> Tensor:
        """Decode each hypothesis's last token, (B, K). Return (B × K, classes) in the arena."""
        compute, decoder = self.compute, self._model.decoder
        live = tokens.numel()
        column = F.pad(tokens.flatten(), (0, compute.tiling.pad(live) - live))
        x = decoder.embed(column, torch.full_like(column, self._step), compute)

        self._step += 1
        used = self._step * self._beam
        self._ancestry[: self._sentences, :, used - self._beam : used] = self._only_itself
        sentences, ancestry = slice(self._sentences), self._ancestry[:, None, :, :used]
        bias = self._source_bias
        caches = zip(self._target_cache, self._source_cache, strict=True)
        for layer, (own, source) in enumerate(caches):
            self._cached[f"decoder.{layer}.self_attention"] = own[:, sentences, :, :used], ancestry
            self._cached[f"decoder.{layer}.cross_attention"] = source[:, sentences], bias
        for block in decoder.blocks:
            block.step(x, self)
        return self._model.log_probabilities(decoder.norm.forward(x, compute), live, compute)

    def reorder(self, parents: Tensor) -> None:
        arena, ancestry = self.compute.arena, self._used_ancestry()
        with arena.frame():
            index = parents[:, :, None].expand_as(ancestry)
            ancestry.copy_(torch.gather(ancestry, 1, index, out=arena.take(*ancestry.shape)))

    def _used_ancestry(self) -> Tensor:
        return self._ancestry[: self._sentences, :, : self._step * self._beam]

    def keep(self, survivors: NDArray[np.intp]) -> None:
        ancestry, used = self._used_ancestry(), self._step * self._beam
        for place, sentence in enumerate(survivors.tolist()):
            if place != sentence:
                for cache in (self._source_cache, self._target_cache[..., :used, :]):
                    cache[:, :, place] = cache[:, :, sentence]
                for mask in (self._source_bias, ancestry):
                    mask[place] = mask[sentence]
        self._sentences = len(survivors)

    def append(self, block: str, projected: Tensor) -> None:
        self._cached[block][0][:, :, :, -self._beam :] = self._by_head(projected)[1:]

    def _by_head(self, projected: Tensor) -> Tensor:
        """View the rows of the live hypotheses as (projections, B, H, K, d)."""
        shape = self._sentences, self._beam, -1, self._heads, self._source_cache.shape[-1]
        return projected[: self._sentences * self._beam].view(shape).permute(2, 0, 3, 1, 4)

    def attend(self, block: str, projected: Tensor) -> Tensor:
        arena, count, parts = self.compute.arena, self._sentences, self._by_head(projected)
        (cache, bias), live, size = self._cached[block], count * self._beam, parts.shape[-1]
        q = arena.take(*parts.shape[1:]).copy_(parts[0]).flatten(0, 1)
        k, v = cache.flatten(1, 2)
        weights = probabilities(q, k.mT, bias[:count], arena.take(*q.shape[:2], k.shape[1]))
        mixed = arena.take(*q.shape).baddbmm_(weights, v, beta=0).view(parts.shape[1:])
        out = self.compute.take(len(projected), self._heads * size)
        out[:live].view(count, self._beam, self._heads, size).copy_(mixed.transpose(1, 2))
        if live < len(out):
            out[live:].zero_()
        return out
