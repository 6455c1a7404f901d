"""Applying a keyed dropout mask, which backward makes again and so never has to save."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from scrimp.ops._dropout import KeyedDropout


class Mask(NamedTuple):
    """One site's mask: for each vector of its input, where that vector's part of the pool is."""

    pool: KeyedDropout
    offsets: Tensor

    def like(self, x: Tensor) -> Tensor:
        """Return 0 where an element of `x` is dropped, and 1 / (1 − rate) where it is kept."""
        width = x.numel() // len(self.offsets)
        return self.pool.windows(self.offsets, width).view(x.shape).to(x.dtype)


def dropped(x: Tensor, mask: Mask) -> Tensor:
    return _Dropout.apply(x, mask)  # type: ignore[no-any-return, no-untyped-call]


def dropped_product(weights: Tensor, values: Tensor, mask: Mask) -> Tensor:
    """Return `dropped(weights) @ values`. Keeps: both operands, but no second copy of `weights`."""
    if torch.is_autocast_enabled(weights.device.type):  # backward would have to repeat its casts
        return dropped(weights, mask) @ values
    return _DroppedProduct.apply(weights, values, mask)  # type: ignore[no-any-return, no-untyped-call]


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: Mask) -> Tensor:
        ctx.mask = mask
        # Detached, because the model could not modify a view in place.
        return mask.like(x).mul_(x).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return dropped(grad, ctx.mask), None


class _DroppedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: Tensor, values: Tensor, mask: Mask) -> Tensor:
        ctx.save_for_backward(weights, values)
        ctx.mask = mask
        return (mask.like(weights).mul_(weights) @ values).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        weights, values = ctx.saved_tensors
        mask = ctx.mask.like(weights)
        if torch.is_grad_enabled():  # a gradient that will be differentiated in turn
            return (grad @ values.mT) * mask, (mask * weights).mT @ grad, None
        weights_grad = (grad @ values.mT).mul_(mask)
        return weights_grad, mask.mul_(weights).mT @ grad, None
