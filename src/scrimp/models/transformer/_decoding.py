"""The decoder one step at a time, with a key-value cache.

Shapes: L layers, B sentences, H heads, K hypotheses a sentence, S source slots, d head size.
"""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from scrimp.models.transformer._blocks import Block, CrossAttention, SelfAttention
from scrimp.models.transformer._model import Transformer
from scrimp.ops._attention import probabilities
from scrimp.ops._compute import Compute
from scrimp.ops._geometry import grid_width
from scrimp.text._vocabulary import Ids


class Decoding:
    """The state of a search over some sentences.

    Step t adds K entries to a sentence's cache, one for each hypothesis, and they never move. A
    hypothesis attends to all t × K of them through a mask that shows only its ancestors. Choosing
    survivors then reorders that small mask, where the usual design copies the whole cache.
    """

    def __init__(
        self, model: Transformer, sources: list[Ids], beam: int, steps: int, compute: Compute
    ) -> None:
        spec, stack = model.spec, compute.stack
        self._model, self._compute = model, compute
        self._sentences, self._beam, self._heads = len(sources), beam, spec.heads
        self._step = 0

        slots = grid_width(max(map(len, sources)))
        outer, size = (spec.decoder_layers, 2, len(sources), spec.heads), spec.dim // spec.heads
        self._source_cache = stack.take(*outer, slots, size)  # (L, 2, B, H, S, d)
        with stack.frame():
            memory = model.encode(sources, compute)
            self._source_bias = memory.packing.key_bias
            readers = [block for block in model.decoder.blocks if isinstance(block, CrossAttention)]
            for cache, block in zip(self._source_cache, readers, strict=True):
                with stack.frame():
                    keys_values = compute.linear(memory.states, block.memory)
                    cache.flatten(1, 2).copy_(memory.packing.to_grid(keys_values, 2, spec.heads))
        self._target_cache = stack.take(*outer, steps * beam, size)  # the peak
        self._ancestry = stack.take(len(sources), beam, steps * beam)
        self._only_itself = stack.take(beam, beam).fill_(-math.inf).fill_diagonal_(0)

    def log_probabilities(self, tokens: NDArray[np.int64]) -> Tensor:
        """Feed each hypothesis its last token, (B, K), and get (B × K, classes) on the stack."""
        compute, decoder = self._compute, self._model.decoder
        live = tokens.size
        ids = np.zeros(compute.tiling.pad(live), np.int64)
        ids[:live] = tokens.ravel()
        column = torch.from_numpy(ids).to(compute.stack.device)
        x = decoder.embed(column, torch.full_like(column, self._step), compute)

        self._step += 1
        used = self._step * self._beam
        self._ancestry[: self._sentences, :, used - self._beam : used] = self._only_itself
        layer = -1
        for block in decoder.blocks:
            layer += isinstance(block, SelfAttention)
            with compute.stack.frame():
                features = self._features(block, block.project(x, compute), layer)
                x += block.branch(features, compute)
        return self._model.log_probabilities(decoder.norm.forward(x, compute), live, compute)

    def advance(self, parents: NDArray[np.int64], survivors: NDArray[np.intp]) -> None:
        """Give each hypothesis its parent's past, then make sentence `survivors[i]` the i-th.

        A survivor must stay where it is or move down into the place of one that left.
        """
        stack, used = self._compute.stack, self._step * self._beam
        ancestry = self._ancestry[: self._sentences, :, :used]
        with stack.frame():
            index = torch.from_numpy(parents).to(stack.device)[:, :, None].expand_as(ancestry)
            ancestry.copy_(torch.gather(ancestry, 1, index, out=stack.take(*ancestry.shape)))
        for place, sentence in enumerate(survivors.tolist()):
            if place != sentence:
                for cache in (self._source_cache, self._target_cache[..., :used, :]):
                    cache[:, :, place] = cache[:, :, sentence]
                for mask in (self._source_bias, ancestry):
                    mask[place] = mask[sentence]
        self._sentences = len(survivors)

    def _features(self, block: Block, projected: Tensor, layer: int) -> Tensor:
        if not isinstance(block, SelfAttention | CrossAttention):
            return projected.relu_()
        stack, count, used = self._compute.stack, self._sentences, self._step * self._beam
        live, size = count * self._beam, self._source_cache.shape[-1]
        parts = projected[:live].view(count, self._beam, -1, self._heads, size)
        parts = parts.permute(2, 0, 3, 1, 4)  # (parts, B, H, K, d)
        if isinstance(block, SelfAttention):
            cache = self._target_cache[layer, :, :count, :, :used]
            cache[:, :, :, -self._beam :] = parts[1:]
            bias = self._ancestry[:count, None, :, :used]
        else:
            cache, bias = self._source_cache[layer, :, :count], self._source_bias[:count]
        q = stack.take(*parts.shape[1:]).copy_(parts[0]).flatten(0, 1)
        k, v = cache.flatten(1, 2)
        weights = probabilities(q, k.mT, bias, stack.take(*q.shape[:2], k.shape[1]))
        mixed = stack.take(*q.shape).baddbmm_(weights, v, beta=0).view(parts.shape[1:])
        out = self._compute.take(len(projected), self._heads * size)
        out[:live].view(count, self._beam, self._heads, size).copy_(mixed.transpose(1, 2))
        out[live:].zero_()
        return out
