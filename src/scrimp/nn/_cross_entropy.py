"""`linear_cross_entropy`: the chunked loss as an autograd Function, sized to a memory budget."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from scrimp.errors import InputError
from scrimp.memory._arena import Arena
from scrimp.memory._devices import get_device
from scrimp.memory._sizes import ALIGNMENT, Size, parse_size, require_bytes
from scrimp.memory._workspace import workspace
from scrimp.ops._compute import Compute
from scrimp.ops._gemm import choose_tiling
from scrimp.ops._geometry import UPCAST_ELEMENTS, Tiling, weight_block
from scrimp.ops._loss import ChunkedLoss
from scrimp.ops._weights import Weight
from scrimp.utils._context import IS_TRACING

_TILING = Tiling((256, 64))
_Inputs = tuple[Tensor, Tensor, Tensor | None, Tensor]  # hidden, weight, bias and target
_Grads = list[Tensor | None]  # of hidden, weight and bias


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    label_smoothing: float = 0.0,
    ignore_index: int = -100,
    reduction: Literal["mean", "sum", "none"] = "mean",
    memory: Size = "64MiB",
) -> Tensor:
    """Compute `F.cross_entropy(F.linear(hidden, weight, bias), target)` without the full logits.

    The logits are computed a chunk of rows at a time. Matrix multiplications run in the dtype of
    `weight`, and the softmax in fp32 or better.

    Args:
        hidden: The input of the linear layer, of shape (..., width).
        weight: The weight of the linear layer, of shape (classes, width).
        target: The class index for each row of `hidden`, of shape (...).
        bias: The bias of the linear layer, of shape (classes,), or None.
        label_smoothing: The amount of label smoothing, from 0 to 1.
        ignore_index: A target value that adds nothing to the loss or to the gradients.
        reduction: "mean" or "sum" over the targets that are not ignored, or "none".
        memory: The most tensor memory to hold at once, forward and backward, beyond the inputs,
            the result and their gradients. Give bytes, or a size such as "64MiB" or "10%".

    Returns:
        The loss, in fp32 or better: a scalar, or of the shape of `target` with "none". If every
        target is ignored the mean is 0, where torch gives NaN.

    Raises:
        InputError: If the shapes do not match, a target is neither a class nor `ignore_index`,
            `label_smoothing`, `reduction` or `memory` is invalid, or the device is unsupported.
        BudgetTooSmall: If `memory` cannot hold a chunk of one row.
    """
    if IS_TRACING.get():
        logits = F.linear(hidden.reshape(-1, hidden.shape[-1]), weight, bias)
        losses = F.cross_entropy(
            logits, target.flatten().long(), ignore_index=ignore_index, reduction=reduction
        )
        return losses.view(target.shape) if reduction == "none" else losses
    inputs = hidden, weight, bias, target
    _check(inputs, label_smoothing, ignore_index, reduction)
    budget = parse_size(memory, get_device(hidden.device).available_bytes)
    job = _Job.fitting(budget, inputs, label_smoothing, ignore_index)
    # Inside a Function, `needs_input_grad` is true even under `no_grad`.
    eager = torch.is_grad_enabled() and reduction != "none"
    loss: Tensor = _LinearCrossEntropy.apply(job, reduction, eager, *inputs)  # type: ignore[no-untyped-call]
    return loss


def loss_and_gradients(
    inputs: _Inputs, smoothing: float, scale: Tensor | None, grads: _Grads, budget: int
) -> Tensor:
    """Return the summed loss, and put `scale` times its gradients in `grads`, without autograd.

    `grads` holds a buffer, or None, for each of `hidden`, `weight` and `bias`. The gradient of
    `hidden` is overwritten. The other two are added to, which avoids a second weight-sized tensor.
    """
    if inputs[0].is_cpu:  # the host would have to wait for a GPU, whose kernels check the targets
        _check(inputs, smoothing, -100, "sum")
    scales = None if scale is None else scale.expand(inputs[3].numel())
    return _Job.fitting(budget, inputs, smoothing, -100).run_into(inputs, scales, grads).sum()


def _check(inputs: _Inputs, smoothing: float, ignore_index: int, reduction: str) -> None:
    hidden, weight, bias, target = inputs
    if reduction not in ("mean", "sum", "none"):
        raise InputError(f"reduction must be 'mean', 'sum' or 'none', but got {reduction!r}.")
    if not 0 <= smoothing <= 1:
        raise InputError(f"label_smoothing must be from 0 to 1, but got {smoothing}.")
    if weight.dim() != 2 or hidden.shape != (*target.shape, weight.shape[1]):
        raise InputError(
            "Expected hidden (..., width), weight (classes, width) and target (...), but got "
            f"{tuple(hidden.shape)}, {tuple(weight.shape)} and {tuple(target.shape)}."
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise InputError(f"Expected a bias of ({len(weight)},), but got {tuple(bias.shape)}.")
    if target.is_floating_point():
        raise InputError(f"target must hold class numbers, but its type is {target.dtype}.")
    invalid = ((target < 0) | (target >= len(weight))) & (target != ignore_index)
    if invalid.any():
        raise InputError(
            f"The target {int(target[invalid][0])} is neither a class from 0 to {len(weight) - 1} "
            f"nor ignore_index ({ignore_index})."
        )


@dataclass(frozen=True)
class _Job:
    """The settings of one loss computation, with its chunk size and scratch memory."""

    smoothing: float
    ignore_index: int
    tiling: Tiling
    chunk_rows: int
    scratch_bytes: int
    sum_in_fp32: bool  # whether a low-precision weight's gradient has an fp32 accumulator

    @staticmethod
    def fitting(budget: int, inputs: _Inputs, smoothing: float, ignore_index: int) -> "_Job":
        """Choose the tiling and chunk size that fit in `budget`, or raise `BudgetTooSmall`."""
        hidden, weight, _, target = inputs
        (classes, width), rows = weight.shape, target.numel()
        size = weight.element_size()
        exact = max(size, 4)
        scratch_per_row = classes * (size if size == exact else size + exact) + 2 * width * size
        per_row = scratch_per_row + 16 * exact  # plus a few numbers for each row of a chunk
        scratch = 8 * ALIGNMENT
        # Outside the scratch: a few numbers for each row and class, and any copy of an input.
        outside = rows * (8 + 3 * exact) + 3 * classes * exact
        outside += sum(t.nbytes for t in (hidden, weight) if not t.is_contiguous())
        tiling, kernel_bytes = choose_tiling(_TILING, weight, budget - scratch - outside - per_row)
        outside += kernel_bytes
        minimum = scratch + outside + per_row
        require_bytes(budget, minimum, f"A loss over {classes} classes")
        staging = weight_block(classes) * width * size + 4 * min(UPCAST_ELEMENTS, classes * width)
        sum_in_fp32 = size < exact and 2 * (4 * weight.numel() + staging) <= budget - minimum
        if sum_in_fp32:
            scratch += staging
            outside += 4 * weight.numel()
        # On a CPU, larger chunks gain nothing, because they do not fit in the cache.
        most = 2 * _TILING.tiles[0] if weight.is_cpu else rows
        chunk = max(1, min((budget - scratch - outside) // per_row, most, rows))
        if _TILING.tiles[-1] < chunk < rows:
            chunk -= chunk % _TILING.tiles[-1]
        scratch += chunk * scratch_per_row
        return _Job(smoothing, ignore_index, tiling, chunk, scratch, sum_in_fp32)

    def run(
        self, inputs: tuple[Any, ...], scale: Tensor | None, wanted: tuple[bool, ...]
    ) -> tuple[Tensor, _Grads]:
        """Return each row's loss and, if each row's `scale` is given, the `wanted` gradients."""
        hidden, weight = inputs[:2]
        exact = torch.promote_types(weight.dtype, torch.float32)
        dtypes = hidden.dtype, exact if self.sum_in_fp32 else weight.dtype, exact
        grads = [
            like.new_zeros(like.shape, dtype=dtype) if scale is not None and want else None
            for like, dtype, want in zip(inputs, dtypes, wanted, strict=False)
        ]
        return self.run_into(inputs, scale, grads), grads

    def run_into(self, inputs: tuple[Any, ...], scale: Tensor | None, grads: _Grads) -> Tensor:
        """Return each row's loss, and put the gradients in the existing buffers `grads`."""
        hidden, weight, bias, target = inputs

        def parameter(value: Tensor, grad: Tensor | None) -> Weight:
            operand = value.contiguous().to(weight.dtype)
            return Weight(value, operand, value.new_empty(0) if grad is None else grad)

        linear = parameter(weight, grads[1]), None if bias is None else parameter(bias, grads[2])
        loss = ChunkedLoss(*linear, self.smoothing, self.ignore_index, self.chunk_rows)
        width = weight.shape[1]
        with (
            workspace(weight.device).borrow(self.scratch_bytes) as scratch,
            torch.autocast(weight.device.type, enabled=False),
        ):
            return loss(
                hidden.reshape(-1, width),
                target.reshape(-1).long(),
                Compute(Arena(scratch), weight.dtype, self.tiling),
                scale,
                None if grads[0] is None else grads[0].view(-1, width),
            )


class _LinearCrossEntropy(torch.autograd.Function):
    """The chunked loss. It saves its inputs and, for a sum or a mean, their gradients.

    The gradients of a sum or a mean are known up to a scalar factor, so the forward pass computes
    them while it has the logits. With no reduction, and in a second backward pass, the logits are
    recomputed.
    """

    @staticmethod
    def forward(ctx: Any, job: _Job, reduction: str, eager: bool, *inputs: Any) -> Tensor:
        hidden, _, _, target = inputs
        ctx.save_for_backward(*inputs)
        ctx.job = job
        ctx.factor = 1.0
        if reduction == "mean":
            ctx.factor /= max(1, int((target != job.ignore_index).sum()))
        eager = eager and any(ctx.needs_input_grad)
        factor = torch.tensor(ctx.factor, dtype=torch.float64, device=hidden.device)
        scale = factor.expand(target.numel()) if eager else None
        losses, grads = job.run(inputs, scale, ctx.needs_input_grad[3:])
        ctx.grads = grads if eager else None
        return losses.view(target.shape) if reduction == "none" else losses.sum() * ctx.factor

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        if ctx.grads is not None:
            grads, ctx.grads = [g if g is None else g.mul_(grad) for g in ctx.grads], None
        else:
            scale = (grad * ctx.factor).expand(inputs[3].shape).reshape(-1)
            grads = ctx.job.run(inputs, scale, ctx.needs_input_grad[3:])[1]
        return (None, None, None, *grads, None)
