"""One layer's attention for a chunk: to its own keys, and to the earlier ones a block at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from scrimp.train_step.interception._masks import Mask
from scrimp.train_step.long_rows._kernels import (
    Attended,
    Tile,
    attend,
    attend_backward,
    exact_type,
    merged,
)
from scrimp.train_step.long_rows._masks import ChunkMask


@dataclass(frozen=True)
class Attention:
    """The settings of one layer. `dropout` has a vector of all the keys for each query."""

    layer: nn.Module
    mask: ChunkMask
    scale: float
    cap: float | None
    dropout: Mask | None

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> Tensor:
        """Return the output, of shape (rows, positions, heads, width).

        `sinks` has a score for each head, which takes a share of the attention and gives nothing.
        """
        kind = query.device.type
        dtype = query.dtype
        if torch.is_autocast_enabled(kind) and dtype != torch.float64:
            dtype = torch.get_autocast_dtype(kind)
        operands = (_with_dense_vectors(each.to(dtype)) for each in (query, key, value))
        with torch.autocast(kind, enabled=False):
            return _Attend.apply(self, *operands, sinks)  # type: ignore[no-any-return, no-untyped-call]

    def forward(self, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> Attended:
        chunk = self.mask.chunk
        history = chunk.history
        if history:
            known = history.result(self.layer, chunk.positions)
            if known:
                return known
            history.add_keys(self.layer, chunk.positions, key, value)
        blocks = self._blocks(query, key, value)
        parts = (attend(query, keys, values, tile) for _, keys, values, tile in blocks)
        found = next(parts)
        for part in parts:
            found = merged(found, part)
        if sinks is not None:
            nothing = found.output.new_zeros(())
            found = merged(found, Attended(nothing, sinks.to(found.log_total)[:, None]))
        found = found._replace(output=found.output.to(query.dtype))
        if history:
            history.add_result(self.layer, chunk.positions, found)
        return found

    def backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, whole: Attended
    ) -> list[Tensor]:
        """Return the gradients of the chunk's own operands. Later chunks must have come first."""
        chunk = self.mask.chunk
        history = chunk.history
        query_grad = torch.zeros_like(query, dtype=exact_type(query))
        own: list[Tensor] = []
        for positions, keys, values, tile in self._blocks(query, key, value):
            share, *of_the_keys = attend_backward(grad, query, keys, values, whole, tile)
            query_grad += share
            if positions == chunk.positions:
                own = of_the_keys
            elif history:
                history.add_gradients(self.layer, positions, *of_the_keys)
        if history:
            later = history.gradients(self.layer, chunk.positions)
            own = [first.add_(second) for first, second in zip(own, later, strict=True)]
        return [each.to(query.dtype) for each in (query_grad, *own)]

    def _blocks(
        self, query: Tensor, key: Tensor, value: Tensor
    ) -> Iterator[tuple[range, Tensor, Tensor, Tile]]:
        chunk = self.mask.chunk
        for positions, visible, is_causal in self.mask.blocks():
            if chunk.history and positions != chunk.positions:
                key, value = chunk.history.keys(self.layer, positions)
            tile = Tile(self.scale, self.cap, visible, is_causal, self._gains(query, positions))
            yield positions, key, value, tile

    def _gains(self, query: Tensor, keys: range) -> Tensor | None:
        if self.dropout is None:
            return None
        pool, offsets = self.dropout
        return pool.windows(offsets + keys.start, len(keys)).view(*query.shape[:-1], len(keys))


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, attention: Attention, *operands: Any) -> Tensor:
        found = attention.forward(*operands)
        if attention.mask.has_padding:
            attention.mask.chunk.blind.append((found.log_total == -math.inf).any(1))
        # It is a copy, as the history's own memory is written to again.
        output = found.output.transpose(1, 2).clone(memory_format=torch.contiguous_format)
        ctx.save_for_backward(*operands, output, found.log_total.clone())
        ctx.attention = attention
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, output, log_total = ctx.saved_tensors
        whole = Attended(output.transpose(1, 2), log_total)
        grad = grad.contiguous().transpose(1, 2)
        grads = ctx.attention.backward(grad, query, key, value, whole)
        sinks_grad = None
        if sinks is not None:
            shares = (sinks[:, None] - log_total).exp()
            sinks_grad = -(shares * (grad * whole.output).sum(-1)).sum((0, 2)).to(sinks.dtype)
        return None, *grads, sinks_grad


def _with_dense_vectors(x: Tensor) -> Tensor:
    """The fused kernel takes any strides but the last."""
    return x if x.stride(-1) == 1 else x.contiguous()
