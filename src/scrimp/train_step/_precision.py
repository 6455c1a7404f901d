"""Training bf16 and fp16 weights with fp32 sums, whose small terms half precision would lose."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

MASTER = "master_weight"  # the name of a weight's fp32 values in the optimizer's state


def is_half(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype in (torch.bfloat16, torch.float16)


def exact_dtype(weight: Tensor) -> torch.dtype:
    """Return the type of a weight's gradient and of its optimizer state."""
    return torch.float32 if is_half(weight) else weight.dtype


def exact_bytes(weight: Tensor) -> int:
    return weight.numel() * exact_dtype(weight).itemsize


def widen_gradients(weights: Iterable[Tensor]) -> None:
    """Have autograd sum the half-precision weights' gradients in fp32."""
    for weight in filter(is_half, weights):
        _set_gradient_type(weight, torch.float32)


def narrow_gradients(weights: Iterable[Tensor], check: Callable[[], None]) -> None:
    """Give each gradient its weight's type again, as any other code expects.

    `check` is called after each, since the allocator keeps the pages of the wide ones.
    """
    for weight in filter(is_half, weights):
        _set_gradient_type(weight, weight.dtype)
        check()


def _set_gradient_type(weight: Tensor, dtype: torch.dtype) -> None:
    if weight.grad_dtype != dtype:
        grad = weight.grad
        weight.grad = None  # torch refuses the change while there is one
        weight.grad_dtype = dtype
        weight.grad = None if grad is None else grad.to(dtype)
