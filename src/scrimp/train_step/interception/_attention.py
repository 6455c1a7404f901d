"""Attention whose dropout is the caller's own. torch's fused kernels draw theirs out of sight."""

import math
from collections.abc import Callable

import torch
from torch import Tensor


def attention_with(
    dropped_product: Callable[[Tensor, Tensor, float], Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Compute `F.scaled_dot_product_attention`, with another `dropout(weights, p) @ values`."""
    if enable_gqa and query.shape[:-2] != key.shape[:-2]:
        key = _for_each_head(key, query.shape[-3])
        value = _for_each_head(value, query.shape[-3])
    if scale is None:
        scale = query.shape[-1] ** -0.5
    scores = (query * scale) @ key.mT
    fully_masked = None  # queries that may attend to no key get zeros
    if is_causal:
        scores += scores.new_full(scores.shape[-2:], -math.inf).triu_(1)
    if attn_mask is not None:
        if attn_mask.dtype == torch.bool:
            attn_mask = scores.new_full(attn_mask.shape, -math.inf).masked_fill_(attn_mask, 0)
        fully_masked = _fully_masked_queries(attn_mask)
        scores += _zeroed(attn_mask, fully_masked)  # or their softmax would be NaN
    out = dropped_product(scores.softmax(-1), value, dropout_p)
    return _zeroed(out, fully_masked)


def _for_each_head(x: Tensor, heads: int) -> Tensor:
    """Repeat the keys or values that a group of query heads shares."""
    return x.repeat_interleave(heads // x.shape[-3], -3)


def _fully_masked_queries(mask: Tensor) -> Tensor | None:
    """Return None if there are none. On a GPU, finding that out would make the host wait."""
    fully_masked = mask.detach().amax(-1, keepdim=True) == -math.inf
    if fully_masked.is_cuda or fully_masked.any():
        return fully_masked
    return None


def _zeroed(x: Tensor, where: Tensor | None) -> Tensor:
    if where is None:
        return x
    return x.masked_fill(where, 0)
