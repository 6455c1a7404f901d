"""Faster, smaller dropout for a split batch, whose masks differ from the whole batch's anyway.

On a CPU, torch spends a seventh of a Transformer's update drawing masks, and saves them as floats.
The masks here come from a faster generator, seeded from torch's, and take one byte an element.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from scrimp.memory._windows import windows

UNSPLIT_COST = 3  # torch's own dropout and attention hold at most this many times as much memory
_ATTENTION_ARGUMENTS = "query", "key", "value", "attn_mask", "dropout_p", "is_causal"
_LEVELS = 2**16  # a dropout rate is rounded to a multiple of 1 / _LEVELS


def leaner(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """Run a dropout or attention call with less memory, or return None if it is unsupported."""
    if func is not F.dropout and func is not F.scaled_dot_product_attention:
        return None
    x = args[0] if args else None
    if type(x) is not Tensor or not x.is_cpu or x.is_nested or x.layout != torch.strided:
        return None
    if func is F.scaled_dot_product_attention:
        return _lean_attention(args, kwargs)
    if kwargs["training"] and not kwargs["inplace"] and _is_usable(kwargs["p"]):
        return _Dropout.apply(x, kwargs["p"])  # type: ignore[no-any-return, no-untyped-call]
    return None


def _is_usable(rate: float) -> bool:
    return 0.001 <= rate <= 0.999


def _draw(like: Tensor, rate: float) -> tuple[Tensor, float]:
    """Return a mask that is 1 where an element is kept, and the scale for the kept elements."""
    dropped = round(rate * _LEVELS)
    bits = np.random.SFC64(torch.randint(2**62, (1,), device="cpu").tolist())
    kept = like.new_empty(like.shape, dtype=torch.bool)
    for window in windows(kept):
        draws = torch.from_numpy(bits.random_raw(-(-len(window) // 4)).view(np.int16))
        torch.ge(draws[: len(window)], dropped - _LEVELS // 2, out=window)
    return kept.view(torch.uint8), _LEVELS / (_LEVELS - dropped)


def _masked(x: Tensor, kept: Tensor, gain: float) -> Tensor:
    if torch.is_grad_enabled():  # a gradient that will be differentiated in turn
        return x * kept * gain
    out = kept.to(x.dtype)
    return torch.addcmul(x.new_zeros(()), out, x, value=gain, out=out)


class _Dropout(torch.autograd.Function):
    """Dropout that saves its mask as bytes."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, rate: float) -> Tensor:
        kept, ctx.gain = _draw(x, rate)
        ctx.save_for_backward(kept)
        return _masked(x, kept, ctx.gain)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _masked(grad, ctx.saved_tensors[0], ctx.gain), None


class _DropoutMatmul(torch.autograd.Function):
    """`dropout(weights) @ values`, without saving the weights after dropout."""

    @staticmethod
    def forward(ctx: Any, weights: Tensor, values: Tensor, rate: float) -> Tensor:
        kept, ctx.gain = _draw(weights, rate)
        ctx.save_for_backward(weights, values, kept)
        return (_masked(weights, kept, ctx.gain) @ values).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        weights, values, kept = ctx.saved_tensors
        if torch.is_grad_enabled():
            weights_grad = _masked(grad @ values.mT, kept, ctx.gain)
            return weights_grad, _masked(weights, kept, ctx.gain).mT @ grad, None
        mask = kept.to(weights.dtype)
        grad = grad * ctx.gain
        return (grad @ values.mT).mul_(mask), mask.mul_(weights).mT @ grad, None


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


def _lean_attention(args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """With dropout, torch's CPU attention saves three copies of the weights. This saves one."""
    given = dict(zip(_ATTENTION_ARGUMENTS, args, strict=False)) | kwargs
    plain = args[0].element_size() >= 4 and not torch.is_autocast_enabled("cpu")
    same_heads = len({given[name].shape[:-2] for name in _ATTENTION_ARGUMENTS[:3]}) == 1
    two_masks = given.get("is_causal") and given.get("attn_mask") is not None
    if not (_is_usable(given.get("dropout_p", 0)) and plain and same_heads) or two_masks:
        return None
    return attention_with(_DropoutMatmul.apply, *args, **kwargs)
