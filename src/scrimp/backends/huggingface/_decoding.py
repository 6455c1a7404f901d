"""Incremental decoding with a pretrained model's own modules, and the memory that it takes.

Shapes: B sentences, H heads, K hypotheses for each sentence, S source tokens, d head size.
"""

import math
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
from scrimp.backends.huggingface._layers import Attention, FeedForward, Module, Network
from scrimp.memory._devices import Device, upload
from scrimp.memory._sizes import MIB
from scrimp.ops._geometry import spans
from scrimp.ops._matrix import Matrix
from scrimp.text._tokenizer import Ids
from scrimp.train_step.offloading._stream import Stream
from scrimp.train_step.probing._pressure import GrowthCheck

GROWTH = 8 * MIB  # of freed tensors that the allocator may keep


class CacheFull(Exception):
    """The sentences that are still running have no room for another step."""


class SearchShape(NamedTuple):
    """The size of one batch of beam search."""

    sentences: int
    source: int  # tokens in the longest
    beam: int

    def nbytes(self, network: Network, steps: int) -> int:
        """Return the least room in which every sentence can take `steps` steps."""
        busiest = max(self.encoding_bytes(network), steps * self.step_bytes(network))
        return self.fixed_bytes(network) + busiest

    def fixed_bytes(self, network: Network) -> int:
        """Return the bytes of the sources' keys and values, and of one step's results."""
        decoder = network.decoder
        cached = 2 * len(decoder.layers) * self.source * decoder.attention_width
        row = len(network.head) + decoder.token_floats(self.source) + 16 * self.beam
        return 4 * self.sentences * (cached + self.beam * row)

    def encoding_bytes(self, network: Network) -> int:
        """Return the bytes that the encoder takes for one sentence."""
        return 4 * self.source * (network.encoder.token_floats(self.source) + 8 * self.source)

    def step_bytes(self, network: Network) -> int:
        """Return what each step adds. While the cache grows, one of its layers is there twice."""
        decoder = network.decoder
        cached = 2 * (len(decoder.layers) + 1) * decoder.attention_width
        return 4 * self.sentences * self.beam * (cached + (3 * decoder.heads + 3) * self.beam)


def padded(sentences: Sequence[Ids], pad: int) -> NDArray[np.int64]:
    rows = np.full((len(sentences), max(map(len, sentences))), pad, np.int64)
    for row, ids in zip(rows, sentences, strict=True):
        row[: len(ids)] = ids
    return rows


def attention_mask(sentences: Sequence[Ids]) -> NDArray[np.int64]:
    return padded([np.ones_like(ids) for ids in sentences], 0)


class Decoding:
    """The decoder's state during a beam search of at most `steps` steps, in `room` bytes.

    As in scrimp's own Transformer, the cache is never reordered: each hypothesis attends to its
    ancestors through a mask. Most translations end long before their limit, so the cache has only
    the room that is left, and takes over that of finished sentences when it is full.

    The tokens that are `left_out` of the softmax leave their probability to the others.
    """

    def __init__(
        self,
        network: Network,
        sources: list[Ids],
        beam: int,
        steps: int,
        room: int,
        device: Device,
        stream: Stream | None,
        left_out: ArrayLike,
    ) -> None:
        self._network, self._decoder, self._stream = network, network.decoder, stream
        self._shape = shape = SearchShape(len(sources), max(map(len, sources)), beam)
        self._step, self._most_steps, self._room = 0, steps, room - shape.fixed_bytes(network)
        self._check, where = GrowthCheck(device, GROWTH), device.torch
        self._empty = partial(torch.empty, dtype=torch.float32, device=where)
        self._source_caches = [self._cache(shape.source) for _ in self._decoder.layers]
        ids, mask = upload([padded(sources, network.pad), attention_mask(sources)], where)
        (self._left_out,) = upload([np.asarray(left_out, np.int64)], where)
        self._source_bias = mask.float().log_()[:, None, None]
        for span in spans(len(sources), max(1, self._room // shape.encoding_bytes(network))):
            self._encode(ids[span], mask[span], span)

        self._caches = [self._cache(0) for _ in self._decoder.layers]
        self._ancestry = self._empty(len(sources), beam, 0)
        self._only_itself = self._empty(beam, beam).fill_(-math.inf).fill_diagonal_(0)
        self._logits = self._empty(len(sources) * beam, len(network.head))
        if relative := self._decoder.relative:  # (H, steps), with the farthest key first
            self._distance_bias = relative.compute_bias(steps, 1)[0, :, :, 0].flip(1)

    def log_probabilities(self, tokens: Tensor) -> Tensor:
        decoder, (count, _, beam) = self._decoder, self._shape
        if (used := (self._step + 1) * beam) > self._ancestry.shape[2]:
            self._grow()
        x = self._embedded(tokens.flatten())
        self._step += 1
        self._ancestry[:count, :, used - beam : used] = self._only_itself
        bias = self._ancestry[:count, None, :, :used]
        if decoder.relative:
            bias = bias + self._distance_bias[:, None, -self._step :].repeat_interleave(beam, 2)
        for layer, own, source in zip(
            decoder.layers, self._caches, self._source_caches, strict=True
        ):
            self._check()
            first, second, third = layer
            assert second is not None
            x = self._residual(
                x,
                first.norm,
                partial(self._attend_to_itself, first, own[:, :count, :, :used], bias),
            )
            x = self._residual(
                x,
                second.norm,
                partial(self._attend, second, source[:, :count], self._source_bias[:count]),
            )
            x = self._residual(x, third.norm, partial(_feed_forward, third))
        return self._classify(decoder.final_norm(x) if decoder.final_norm else x)

    def reorder(self, parents: Tensor) -> None:
        ancestry = self._ancestry[: len(parents), :, : self._step * self._shape.beam]
        ancestry.copy_(ancestry.gather(1, parents[:, :, None].expand_as(ancestry)))

    def keep(self, survivors: NDArray[np.intp]) -> None:
        used = self._step * self._shape.beam
        if len(places := np.flatnonzero(survivors != np.arange(len(survivors)))):
            to, origin = upload([places, survivors[places]], self._logits.device)
            caches = [*self._source_caches, *(cache[:, :, :, :used] for cache in self._caches)]
            for part in (
                *(half for cache in caches for half in cache),
                self._source_bias,
                self._ancestry,
            ):
                part.index_copy_(0, to, part.index_select(0, origin))
        self._shape = self._shape._replace(sentences=len(survivors))

    def _cache(self, slots: int) -> Tensor:
        """Return one layer's keys and values, (2, B, H, slots, d)."""
        heads = self._decoder.heads
        return self._empty(
            2, self._shape.sentences, heads, slots, self._decoder.attention_width // heads
        )

    def _encode(self, ids: Tensor, mask: Tensor, span: slice) -> None:
        encoder = self._network.encoder
        with ExitStack() as hooks:
            for block in (block for layer in encoder.layers for block in layer if block):
                hooks.enter_context(block.norm.register_forward_hook(lambda *_: self._check()))
            states = encoder.module(input_ids=ids, attention_mask=mask)[0]
        for layer, cache in zip(self._decoder.layers, self._source_caches, strict=True):
            assert layer.cross_attention is not None
            self._project(layer.cross_attention, states, cache[:, span])
            self._check()

    def _grow(self) -> None:
        count, _, beam = self._shape
        steps = min(self._most_steps, self._room // self._shape.step_bytes(self._network))
        if steps <= self._step:
            raise CacheFull
        used = self._step * beam
        for index in range(len(self._caches)):
            larger = self._cache(steps * beam)
            larger[:, :, :, :used] = self._caches[index][:, :count, :, :used]
            self._caches[index] = larger
            self._check()
        self._ancestry = F.pad(self._ancestry[:count], (0, steps * beam - used))

    def _embedded(self, tokens: Tensor) -> Tensor:
        decoder = self._decoder
        x = F.embedding(tokens, decoder.embedding) * decoder.embedding_scale
        if decoder.positions:
            table, first = decoder.position_table
            rows = torch.full_like(tokens, first + self._step)
            if (no_position := getattr(decoder.positions, "padding_idx", None)) is not None:
                rows.masked_fill_(tokens == no_position, no_position)  # only M2M100 has this
            x += F.embedding(rows, table)
        return decoder.embedding_norm(x) if decoder.embedding_norm else x

    def _residual(self, x: Tensor, norm: Module, block: Callable[[Tensor], Tensor]) -> Tensor:
        return block(norm(x)).add_(x) if self._decoder.final_norm else norm(block(x).add_(x))

    def _project(self, attention: Attention, x: Tensor, cache: Tensor) -> None:
        count, heads, slots, size = cache.shape[1:]
        for linear, half in zip((attention.key, attention.value), cache, strict=True):
            half.copy_(linear(x).view(count, slots, heads, size).transpose(1, 2))

    def _attend_to_itself(
        self, attention: Attention, cache: Tensor, bias: Tensor, x: Tensor
    ) -> Tensor:
        self._project(attention, x, cache[:, :, :, -self._shape.beam :])
        return self._attend(attention, cache, bias, x)

    def _attend(self, attention: Attention, cache: Tensor, bias: Tensor, x: Tensor) -> Tensor:
        (keys, values), (count, heads, _, size) = cache, cache.shape[1:]
        queries = attention.query(x).view(count, -1, heads, size).transpose(1, 2)
        scores = torch.add(bias, queries @ keys.mT, alpha=self._decoder.query_scale)
        return attention.output((scores.softmax(-1) @ values).transpose(1, 2).reshape(len(x), -1))  # type: ignore[no-any-return]

    def _classify(self, x: Tensor) -> Tensor:
        network, stream, logits = self._network, self._stream, self._logits[: len(x)]
        x, head = x * network.output_scale, network.head
        if isinstance(head, Matrix):
            head(x, logits)
        elif stream and id(head) in stream.data and stream.store.holds(stream.data[id(head)]):
            for rows, values in stream.row_slices(head):
                torch.mm(x, values.T, out=logits[:, rows])
        else:
            torch.mm(x, head.T, out=logits)
        if network.head_bias is not None:
            logits += network.head_bias
        # It is finite, so that differences between the scores of such a token are numbers too.
        logits.index_fill_(1, self._left_out, NEVER)
        return torch.log_softmax(logits, 1, out=logits)


def _feed_forward(block: FeedForward, x: Tensor) -> Tensor:
    hidden = block.activation(block.input(x))
    return block.output(hidden.mul_(block.gated(x)) if block.gated else hidden)  # type: ignore[no-any-return]
