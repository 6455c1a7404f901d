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
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT
    fully_masked = None  # queries that may attend to no key get zeros
    if is_causal:
        scores += scores.new_full(scores.shape[-2:], -math.inf).triu_(1)
    if attn_mask is not None:
        if attn_mask.dtype == torch.bool:
            attn_mask = scores.new_full(attn_mask.shape, -math.inf).masked_fill_(attn_mask, 0)
        fully_masked = attn_mask.detach().amax(-1, keepdim=True) == -math.inf
        fully_masked = fully_masked if fully_masked.is_cuda or fully_masked.any() else None
        scores += attn_mask if fully_masked is None else attn_mask.masked_fill(fully_masked, 0)
    out: Tensor = dropped_product(scores.softmax(-1), value, dropout_p)
    return out if fully_masked is None else out.masked_fill(fully_masked, 0)
