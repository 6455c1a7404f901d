"""Incremental decoding with a pretrained model's own modules.

Shapes: B sentences, H heads, K hypotheses for each sentence, S source tokens, d head size.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from scrimp.backends._exporting import NEVER
from scrimp.backends.huggingface._modules import Parts
from scrimp.backends.huggingface._search_shape import SearchShape
from scrimp.memory._devices import Device, upload
from scrimp.memory._growth import GrowthCheck
from scrimp.memory._sizes import MIB
from scrimp.models._network import (
    AbsolutePositions,
    Attention,
    FeedForward,
    Linear,
    Network,
    Norm,
    RelativePositions,
)
from scrimp.models.transformer._cache import GrowingCache
from scrimp.models.transformer._decoding import Decoding
from scrimp.ops._geometry import spans
from scrimp.ops._matrix import Matrix
from scrimp.ops._precision import Precision
from scrimp.ops._quantising import rounded_weights
from scrimp.text._tokenizer import Ids
from scrimp.train_step import Stream

GROWTH = 8 * MIB  # of freed tensors that the allocator may keep


class CacheFull(Exception):
    """The sentences that are still running have no room for another step."""


class Searched(NamedTuple):
    """The model that a search runs."""

    network: Network
    parts: Parts
    pad: int
    device: Device
    stream: Stream | None  # if some weights are offloaded
    precision: Precision  # to which embeddings are rounded, as the compiled search keeps them
    left_out: ArrayLike  # tokens that leave their probability to the others


def padded(sentences: Sequence[Ids], pad: int) -> NDArray[np.int64]:
    rows = np.full((len(sentences), max(map(len, sentences))), pad, np.int64)
    for row, ids in zip(rows, sentences, strict=True):
        row[: len(ids)] = ids
    return rows


def attention_mask(sentences: Sequence[Ids]) -> NDArray[np.int64]:
    return padded([np.ones_like(ids) for ids in sentences], 0)


class ModuleDecoding(Decoding[GrowingCache]):
    """A beam search of at most `steps` steps, in `room` bytes.

    It calls the model's modules, so adapters, converted layers and offloaded weights all work.
    Most translations end long before their limit, so the cache has only the room that is left, and
    takes over that of finished sentences when it is full.
    """

    def __init__(self, model: Searched, sources: list[Ids], beam: int, steps: int, room: int):
        network = model.network
        where = model.device.torch
        shape = SearchShape(len(sources), max(map(len, sources)), beam)
        self._network = network
        self._parts = model.parts
        self._stream = model.stream
        self._precision = model.precision
        self._longest_source = shape.source
        self._most_steps = steps
        self._room = room - shape.fixed_bytes(network)
        self._check_growth = GrowthCheck(model.device, GROWTH)

        ids, mask = upload([padded(sources, model.pad), attention_mask(sources)], where)
        (self._left_out,) = upload([np.asarray(model.left_out, np.int64)], where)
        source_bias = mask.float().log_()[:, None, None]
        super().__init__(network.decoder, GrowingCache(network.decoder, source_bias, beam))
        at_once = max(1, self._room // shape.encoding_bytes(network))
        for span in spans(len(sources), at_once):
            self._encode(ids[span], mask[span], span)

        self._logits = source_bias.new_empty(len(sources) * beam, network.head.outputs)
        self._distance_bias: Tensor | None = None  # (H, steps), with the farthest key first
        if isinstance(network.decoder.positions, RelativePositions):
            owner = self._parts[network.decoder.positions.name]
            self._distance_bias = owner.compute_bias(steps, 1)[0, :, :, 0].flip(1)

    def log_probabilities(self, tokens: Tensor) -> Tensor:
        if self._cache.is_full:
            self._grow()
        return super().log_probabilities(tokens)

    def _encode(self, ids: Tensor, mask: Tensor, span: slice) -> None:
        """Run transformers' encoder, and store every layer's keys and values of its output."""
        encoder = self._network.encoder
        with ExitStack() as hooks:
            if self._precision != "fp32":
                embedding = self._parts[encoder.embedding.removesuffix(".weight")]
                hooks.enter_context(embedding.register_forward_hook(self._rounded_embeddings))
            for layer in encoder.layers:
                for block in layer.blocks:
                    norm = self._parts[block.norm.name]
                    hooks.enter_context(norm.register_forward_hook(lambda *_: self._check_growth()))
            states = self._parts[encoder.name](input_ids=ids, attention_mask=mask)[0]
        for index, layer in enumerate(self._decoder.layers):
            assert layer.cross_attention is not None
            self._project(layer.cross_attention.memory, states, self._cache.source(index)[:, span])
            self._check_growth()

    def _rounded_embeddings(self, embedding: object, _: object, rows: Tensor) -> Tensor:
        scale: float = getattr(embedding, "embed_scale", 1.0)  # which some have applied by now
        return rounded_weights(rows / scale, self._precision) * scale

    def _grow(self) -> None:
        cache = self._cache
        shape = SearchShape(cache.sentences, self._longest_source, cache.beam)
        steps = min(self._most_steps, self._room // shape.step_bytes(self._network))
        if steps <= cache.steps:
            raise CacheFull
        cache.grow(steps, after_each_layer=self._check_growth)

    def _embed(self, tokens: Tensor, position: int) -> Tensor:
        decoder = self._decoder
        positions = decoder.positions
        x = F.embedding(tokens, self._parts[decoder.embedding])
        x = rounded_weights(x, self._precision) * decoder.embedding_scale
        if isinstance(positions, AbsolutePositions):
            rows = torch.full_like(tokens, positions.first + position)
            if positions.padding is not None:
                rows.masked_fill_(tokens == positions.padding, positions.padding)
            x += F.embedding(rows, self._parts[positions.table])
        if decoder.embedding_norm:
            x = self._apply(decoder.embedding_norm, x)
        return x

    def _self_attention_bias(self) -> Tensor:
        ancestry = super()._self_attention_bias()
        if self._distance_bias is None:
            return ancestry
        distances = self._distance_bias[:, None, -self._cache.steps :]
        return ancestry + distances.repeat_interleave(self._cache.beam, 2)

    def _self_attention(self, block: Attention, x: Tensor, cached: Tensor, bias: Tensor) -> Tensor:
        self._check_growth()  # once for each layer

        def branch(x: Tensor) -> Tensor:
            self._project(block.inputs[1:], x, self._cache.newest(cached))
            return self._attend(block, cached, bias, x)

        return self._residual(x, block.norm, branch)

    def _cross_attention(self, block: Attention, x: Tensor, cached: Tensor, bias: Tensor) -> Tensor:
        return self._residual(x, block.norm, partial(self._attend, block, cached, bias))

    def _feed_forward(self, block: FeedForward, x: Tensor) -> Tensor:
        def branch(x: Tensor) -> Tensor:
            assert block.activation is not None
            hidden = self._parts[block.activation](self._apply(block.input, x))
            if block.gated:
                hidden.mul_(self._apply(block.gated, x))
            return self._apply(block.output, hidden)

        return self._residual(x, block.norm, branch)

    def _classify(self, x: Tensor) -> Tensor:
        network = self._network
        if self._decoder.final_norm:
            x = self._apply(self._decoder.final_norm, x)
        logits = self._logits[: len(x)]
        self._multiply_by_head(x * network.output_scale, logits)
        if network.head.bias:
            logits += self._parts[network.head.bias].view(-1)
        # It is finite, so that differences between the scores of such a token are numbers too.
        logits.index_fill_(1, self._left_out, NEVER)
        return torch.log_softmax(logits, 1, out=logits)

    def _multiply_by_head(self, x: Tensor, out: Tensor) -> None:
        head = self._parts[self._network.head.weight]
        stream = self._stream
        if isinstance(head, Matrix):
            head(x, out)
        elif stream and id(head) in stream.data and stream.store.holds(stream.data[id(head)]):
            for rows, values in stream.row_slices(head):
                torch.mm(x, values.T, out=out[:, rows])
        else:
            torch.mm(x, head.T, out=out)

    def _apply(self, part: Linear | Norm, x: Tensor) -> Tensor:
        return self._parts[part.name](x)  # type: ignore[no-any-return]

    def _residual(self, x: Tensor, norm: Norm, branch: Callable[[Tensor], Tensor]) -> Tensor:
        if self._network.is_pre_norm:
            return branch(self._apply(norm, x)).add_(x)
        return self._apply(norm, branch(x).add_(x))

    def _project(self, key_and_value: Sequence[Linear], x: Tensor, out: Tensor) -> None:
        """Write the keys and the values of `x` to `out`, (2, B, H, slots, d)."""
        count, heads, slots, size = out.shape[1:]
        for linear, half in zip(key_and_value, out, strict=True):
            half.copy_(self._apply(linear, x).view(count, slots, heads, size).transpose(1, 2))

    def _attend(self, block: Attention, cached: Tensor, bias: Tensor, x: Tensor) -> Tensor:
        keys, values = cached
        count, heads, _, size = keys.shape
        queries = self._apply(block.inputs[0], x).view(count, -1, heads, size).transpose(1, 2)
        scores = torch.add(bias, queries @ keys.mT, alpha=self._decoder.query_scale)
        mixed = (scores.softmax(-1) @ values).transpose(1, 2).reshape(len(x), -1)
        return self._apply(block.output, mixed)
