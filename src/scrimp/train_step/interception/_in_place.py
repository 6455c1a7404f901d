"""Accumulating weight gradients directly into `.grad`.

Autograd would allocate a new gradient for every micro-batch. For an embedding, that is a whole
embedding table of zeros, and often sets the peak.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from scrimp.memory._profiles import PROFILES
from scrimp.ops._geometry import spans
from scrimp.sparse._rows import add_rows_
from scrimp.train_step._precision import exact_dtype, is_half
from scrimp.train_step.restoring._hooks import has_hooks

_SMALLEST = 2**16  # the fewest elements in a weight that justify the overhead of Python


def gradient_of(weight: Tensor) -> Tensor:
    """Return `weight.grad`, first setting it to zeros if it is None."""
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight, dtype=exact_dtype(weight))
    return weight.grad


def takes_gradient_in_place(weight: Any) -> bool:
    """Return whether the weight's gradient can be accumulated without autograd.

    A weight with hooks does not qualify, as they expect to receive its gradient.
    """
    return (
        type(weight) is nn.Parameter
        and weight.requires_grad
        and weight.is_contiguous()
        and not weight.is_complex()
        and not has_hooks(weight)
    )


class InPlace:
    """Replacements for embedding and linear calls that accumulate weight gradients in place."""

    def __init__(self) -> None:
        self.adds = True  # False while the model asks autograd for gradients of its own

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run the call with in-place weight gradients, or return None if it is unsupported."""
        if func is F.embedding and _is_large(args[1]):
            options = (kwargs.get(name) for name in ("max_norm", "scale_grad_by_freq", "sparse"))
            if not any(options):
                return _Lookup.apply(*args, kwargs.get("padding_idx"), self)  # type: ignore[no-untyped-call]
        elif func is F.linear and not kwargs and _is_plain_matmul(args[0], args[1]):
            return _Linear.apply(*(*args, None)[:3], False, self)  # type: ignore[no-untyped-call]
        elif func is torch.addmm and not kwargs and _is_plain_matmul(*args[1:3]):
            bias, x, weight = args
            if bias.shape == weight.shape[1:]:
                return _Linear.apply(x, weight, bias, True, self)  # type: ignore[no-untyped-call]
        return None


def _is_large(weight: Any) -> bool:
    wanted = torch.is_grad_enabled() and takes_gradient_in_place(weight)
    return wanted and weight.dim() == 2 and weight.numel() >= _SMALLEST


def _is_plain_matmul(x: Any, weight: Any) -> bool:
    plain = type(x) is Tensor and x.layout == torch.strided and not x.is_nested
    return plain and _is_large(weight) and not torch.is_autocast_enabled(x.device.type)


def _add_in_fp32(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add a half-precision product in slices, so that it never exists whole in a second type."""
    height = max(1, PROFILES[total.device.type].slice_elements // total.shape[1])
    for rows in spans(len(total), height):
        total[rows] += (left[rows] @ right).float()


class _Lookup(torch.autograd.Function):
    """`F.embedding`, with the weight's gradient accumulated in place."""

    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding: int | None, how: InPlace) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.weight, ctx.padding, ctx.how = weight, padding, how
        return F.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        ids, rows = ctx.saved_tensors[0].reshape(-1).long(), grad.reshape(-1, grad.shape[-1])
        if ctx.padding is not None:
            rows = rows * (ids != ctx.padding % len(ctx.weight))[:, None]
        if not ctx.how.adds:
            return None, torch.zeros_like(ctx.weight).index_add(0, ids, rows), None, None
        add_rows_(gradient_of(ctx.weight), ids, rows.to(exact_dtype(ctx.weight)))
        return None, None, None, None


class _Linear(torch.autograd.Function):
    """`F.linear`, for a weight that is (outputs, inputs) or, if `flipped`, (inputs, outputs)."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, flipped: bool, how: InPlace
    ) -> Tensor:
        ctx.save_for_backward(x)
        ctx.weight, ctx.flipped, ctx.how = weight, flipped, how
        # Detached, because the model could not modify a view in place.
        return F.linear(x, weight.T if flipped else weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,), weight = ctx.saved_tensors, ctx.weight
        grad, rows = grad.reshape(-1, grad.shape[-1]), x.reshape(-1, x.shape[-1])
        left, right = (rows.T, grad) if ctx.flipped else (grad.T, rows)
        weight_grad = None
        if not ctx.how.adds:
            weight_grad = left @ right
        elif is_half(weight):
            _add_in_fp32(gradient_of(weight), left, right)
        elif weight.grad is None:
            weight.grad = left @ right
        else:
            weight.grad.addmm_(left, right)
        wants_x, _, wants_bias, *_ = ctx.needs_input_grad
        x_grad = (grad @ (weight.T if ctx.flipped else weight)).view(x.shape) if wants_x else None
        return x_grad, weight_grad, grad.sum(0) if wants_bias else None, None, None
