"""Attention of some queries to one block of keys, with the log-sum-exp that merges the blocks.

Tensors are (rows, heads, positions, width). Backward takes the output and the log-sum-exp of the
attention to all the keys, and gives this block's share of the gradients.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

# torch's public attention does not give the log-sum-exp.
_FLASH = getattr(torch.ops.aten, "_scaled_dot_product_flash_attention_for_cpu", None)
_FLASH_BACKWARD = getattr(
    torch.ops.aten, "_scaled_dot_product_flash_attention_for_cpu_backward", None
)


class Tile(NamedTuple):
    """How the queries meet one block of keys."""

    scale: float
    cap: float | None  # a soft limit on the scores
    visible: Tensor | None  # None if every key is, or if `is_causal` says all
    is_causal: bool  # whether the keys are the queries' own, and each sees those up to itself
    gains: Tensor | None  # dropout's factor for each weight


class Attended(NamedTuple):
    """What queries have found. One that sees no key has zeros, and a `log_total` of −∞."""

    output: Tensor
    log_total: Tensor


def attend(query: Tensor, key: Tensor, value: Tensor, tile: Tile) -> Attended:
    key = _for_each_head(key, query)
    value = _for_each_head(value, query)
    if _FLASH and _is_fused(query, value, tile):
        output, log_total = _FLASH(
            query, key, value, 0.0, tile.is_causal, attn_mask=_bias(tile, query), scale=tile.scale
        )
        if tile.visible is not None:  # the kernel gives 0 there
            log_total = log_total.masked_fill(~tile.visible.any(-1), -math.inf)
        return Attended(output, log_total)
    scores = _masked(_scores(query, key, tile), tile)
    log_total = scores.logsumexp(-1)
    weights = scores.sub_(finite(log_total)[..., None]).exp_()
    if tile.gains is not None:
        weights *= tile.gains
    return Attended(weights.to(value.dtype) @ value, log_total)


def attend_backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, whole: Attended, tile: Tile
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of the queries, the keys and the values."""
    groups = key.shape[1]
    key = _for_each_head(key, query)
    value = _for_each_head(value, query)
    whole = whole._replace(log_total=finite(whole.log_total))
    if _FLASH_BACKWARD and _is_fused(query, value, tile):
        bias = _bias(tile, query)
        grads = _FLASH_BACKWARD(
            grad, query, key, value, *whole, 0.0, tile.is_causal, attn_mask=bias, scale=tile.scale
        )
    else:
        grads = _plain_backward(grad, query, key, value, whole, tile)
    query_grad, key_grad, value_grad = grads
    return query_grad, _for_each_group(key_grad, groups), _for_each_group(value_grad, groups)


def merged(first: Attended, second: Attended) -> Attended:
    """Return the attention to the keys of both, in the type of the log-sum-exp."""
    log_total = torch.logaddexp(first.log_total, second.log_total)
    shift = finite(log_total)
    output = first.output * (first.log_total - shift).exp_()[..., None]
    output.addcmul_(second.output, (second.log_total - shift).exp_()[..., None])
    return Attended(output, log_total)


def finite(log_total: Tensor) -> Tensor:
    """Subtracting −∞ from a masked score would give NaN."""
    return log_total.masked_fill(log_total == -math.inf, 0)


def exact_type(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _plain_backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, whole: Attended, tile: Tile
) -> tuple[Tensor, Tensor, Tensor]:
    scores = _scores(query, key, tile)
    scores_grad = (grad @ value.mT).to(scores.dtype)
    if tile.gains is not None:
        scores_grad *= tile.gains
    scores_grad -= (grad.to(scores.dtype) * whole.output).sum(-1, keepdim=True)
    if tile.cap:
        scores_grad *= (scores / tile.cap).square_().neg_().add_(1)
    weights = _masked(scores, tile).sub_(whole.log_total[..., None]).exp_()
    scores_grad = scores_grad.mul_(weights).mul_(tile.scale).to(query.dtype)
    if tile.gains is not None:
        weights *= tile.gains
    return scores_grad @ key, scores_grad.mT @ query, weights.to(grad.dtype).mT @ grad


def _is_fused(query: Tensor, value: Tensor, tile: Tile) -> bool:
    is_plain = not tile.cap and tile.gains is None
    return is_plain and query.is_cpu and query.shape[-1] == value.shape[-1]


def _scores(query: Tensor, key: Tensor, tile: Tile) -> Tensor:
    scores = (query @ key.mT).to(exact_type(query)).mul_(tile.scale)
    if tile.cap:
        scores.div_(tile.cap).tanh_().mul_(tile.cap)
    return scores


def _masked(scores: Tensor, tile: Tile) -> Tensor:
    if tile.is_causal:
        is_later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu_(1)
        scores.masked_fill_(is_later, -math.inf)
    if tile.visible is not None:
        scores.masked_fill_(~tile.visible, -math.inf)
    return scores


def _bias(tile: Tile, query: Tensor) -> Tensor | None:
    if tile.visible is None:
        return None
    return query.new_full(tile.visible.shape, -math.inf).masked_fill_(tile.visible, 0)


def _for_each_head(x: Tensor, query: Tensor) -> Tensor:
    """Repeat the keys or values that a group of query heads shares."""
    rows, groups, *rest = x.shape
    heads = query.shape[1]
    return x[:, :, None].expand(rows, groups, heads // groups, *rest).flatten(1, 2)


def _for_each_group(grad: Tensor, groups: int) -> Tensor:
    return torch.unflatten(grad, 1, (groups, -1)).sum(2, dtype=exact_type(grad))
