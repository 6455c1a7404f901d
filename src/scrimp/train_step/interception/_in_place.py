"""Accumulating weight gradients directly into `.grad`.

Autograd would allocate a new gradient for every micro-batch. For an embedding, that is a whole
embedding table of zeros, and often sets the peak.
"""

from collections.abc import Iterator
from contextlib import contextmanager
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
_UNSUPPORTED_IN_A_LOOKUP = ("max_norm", "scale_grad_by_freq", "sparse")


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

    @contextmanager
    def returning_gradients(self) -> Iterator[None]:
        """Hand weights' gradients to autograd inside the context, and leave `.grad` to it."""
        before = self.adds
        self.adds = False
        try:
            yield
        finally:
            self.adds = before

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run the call with in-place weight gradients, or return None if it is unsupported."""
        if func is F.embedding:
            return self._embedding(*args, **kwargs)
        if func is F.linear and not kwargs:
            return self._linear(*args)
        if func is torch.addmm and not kwargs:
            return self._addmm(*args)
        return None

    def _embedding(self, ids: Tensor, weight: Tensor, **options: Any) -> Any:
        if not _is_large(weight) or any(map(options.get, _UNSUPPORTED_IN_A_LOOKUP)):
            return None
        return _Lookup.apply(ids, weight, options.get("padding_idx"), self)  # type: ignore[no-untyped-call]

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
        if not _is_plain_matmul(x, weight):
            return None
        return _Linear.apply(x, weight, bias, False, self)  # type: ignore[no-untyped-call]

    def _addmm(self, *args: Any) -> Any:
        """GPT-2's layers call this, with their weights flipped."""
        if not _is_plain_matmul(*args[1:3]):
            return None
        bias, x, weight = args
        if bias.shape != weight.shape[1:]:
            return None
        return _Linear.apply(x, weight, bias, True, self)  # type: ignore[no-untyped-call]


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
        ctx.weight = weight
        ctx.padding = padding
        ctx.how = how
        return F.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        ids = ctx.saved_tensors[0].reshape(-1).long()
        rows = grad.reshape(-1, grad.shape[-1])
        if ctx.padding is not None:  # the vector for padding does not learn
            padding = ctx.padding % len(ctx.weight)
            rows = rows * (ids != padding)[:, None]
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
        ctx.weight = weight
        ctx.flipped = flipped
        ctx.how = how
        # Detached, because the model could not modify a view in place.
        return F.linear(x, weight.T if flipped else weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        weight = ctx.weight
        grad = grad.reshape(-1, grad.shape[-1])
        rows = x.reshape(-1, x.shape[-1])
        # The weight's gradient is `left @ right`.
        if ctx.flipped:
            left = rows.T
            right = grad
        else:
            left = grad.T
            right = rows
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
        x_grad = None
        if wants_x:
            matrix = weight.T if ctx.flipped else weight
            x_grad = (grad @ matrix).view(x.shape)
        bias_grad = grad.sum(0) if wants_bias else None
        return x_grad, weight_grad, bias_grad, None, None
