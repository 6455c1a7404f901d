"""`linear_cross_entropy`: the chunked loss as an autograd Function, sized to a memory budget."""

from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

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
from scrimp.ops._geometry import UPCAST_ELEMENTS, Tiling, spans, weight_block
from scrimp.ops._loss import ChunkedLoss
from scrimp.ops._weights import Weight
from scrimp.utils._context import IS_TRACING

_TILING = Tiling((256, 64))
# For each element of a block of classes: its sum, and the product that is added in both types.
_CLASS_BYTES = 10
_LOGIT_BYTES = 6  # in half precision and in fp32
_PADDING_BYTES = 8 * ALIGNMENT  # each tensor in the arena may waste up to one alignment
_NUMBERS_IN_A_CHUNKS_ROW = 16  # an allowance for the likes of its loss, its scale and its class
_IGNORE_INDEX = -100  # torch's default, and what transformers' labels use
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
    `weight`. The softmax, and the sum of the weight's gradient over the chunks, are in fp32 or
    better at any `memory`.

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
    if IS_TRACING.get():  # a trace takes no memory, and knows how rows flow through these
        logits = F.linear(hidden.reshape(-1, hidden.shape[-1]), weight, bias)
        losses = F.cross_entropy(
            logits, target.flatten().long(), ignore_index=ignore_index, reduction=reduction
        )
        if reduction == "none":
            return losses.view(target.shape)
        return losses
    inputs = (hidden, weight, bias, target)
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
    They are in fp32 or better, and `budget` must leave room for `staging_bytes`.
    """
    hidden, _, _, target = inputs
    if hidden.is_cpu:  # the host would have to wait for a GPU, whose kernels check the targets
        _check(inputs, smoothing, _IGNORE_INDEX, "sum")
    scales = None if scale is None else scale.expand(target.numel())
    job = _Job.fitting(budget, inputs, smoothing, _IGNORE_INDEX, has_accumulator=True)
    return job.run_into(inputs, scales, grads).sum()


def staging_bytes(weight: Tensor) -> int:
    """Return the scratch through which a half-precision weight's gradient is added in fp32."""
    if weight.element_size() >= 4:
        return 0
    classes, width = weight.shape
    block = weight_block(classes) * width * weight.element_size()
    upcast = 4 * min(UPCAST_ELEMENTS, classes * width)
    return block + upcast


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


class _Needs(NamedTuple):
    """The bytes that a loss needs, in the scratch memory and outside it."""

    scratch: int
    outside: int
    scratch_per_row: int  # of a chunk
    per_row: int  # of a chunk, in all

    @staticmethod
    def of(inputs: _Inputs) -> "_Needs":
        hidden, weight, _, target = inputs
        classes, width = weight.shape
        rows = target.numel()
        size = weight.element_size()
        exact = max(size, 4)  # the softmax is in fp32 or better
        is_half = size < exact

        logit = size + exact if is_half else size
        scratch_per_row = classes * logit + 2 * width * size  # with its input and its gradient
        per_row = scratch_per_row + _NUMBERS_IN_A_CHUNKS_ROW * exact

        scratch = _PADDING_BYTES
        # An int64 and three more numbers for each row, three for each class, and any copied input.
        outside = rows * (8 + 3 * exact) + 3 * classes * exact
        outside += sum(each.nbytes for each in (hidden, weight) if not each.is_contiguous())
        if is_half:  # for `by_classes`: one class twice over, and three numbers for each row
            scratch += 2 * _CLASS_BYTES * width + _PADDING_BYTES
            outside += 3 * exact * rows
        return _Needs(scratch, outside, scratch_per_row, per_row)


def _chunk_rows(fitting: int, rows: int, *, is_cpu: bool) -> int:
    """Return how many of the rows to take at once, if there is room for `fitting` of them."""
    chunk = min(fitting, rows)
    if is_cpu:  # larger chunks gain nothing, because they do not fit in the cache
        chunk = min(chunk, 2 * _TILING.tiles[0])
    smallest_tile = _TILING.tiles[-1]
    if smallest_tile < chunk < rows:  # so that a chunk is whole tiles
        chunk -= chunk % smallest_tile
    return max(1, chunk)


@dataclass(frozen=True)
class _Job:
    """The settings of one loss computation, with its chunk size and scratch memory."""

    smoothing: float
    ignore_index: int
    tiling: Tiling
    chunk_rows: int
    scratch_bytes: int
    # Whether a half-precision weight's gradient is summed a block of classes at a time, in a second
    # pass over the logits. That is for a budget with no room for all of it in fp32.
    by_classes: bool

    @staticmethod
    def fitting(
        budget: int,
        inputs: _Inputs,
        smoothing: float,
        ignore_index: int,
        *,
        has_accumulator: bool = False,
    ) -> "_Job":
        """Choose the tiling and chunk size that fit in `budget`, or raise `BudgetTooSmall`."""
        _, weight, _, target = inputs
        needs = _Needs.of(inputs)
        minimum = needs.scratch + needs.outside + needs.per_row
        tiling, kernel_bytes = choose_tiling(_TILING, weight, budget - minimum)
        minimum += kernel_bytes
        require_bytes(budget, minimum, f"A loss over {len(weight)} classes")
        spare = budget - minimum

        # A half-precision weight's gradient is summed in an fp32 accumulator, through the staging.
        needs_accumulator = weight.element_size() < 4 and not has_accumulator
        accumulator = 4 * weight.numel() if needs_accumulator else 0
        staging = staging_bytes(weight)
        # They may take half of the spare room, as the chunks need the rest to be fast.
        by_classes = accumulator > 0 and 2 * (accumulator + staging) > spare
        scratch = needs.scratch
        if not by_classes:
            scratch += staging
            spare -= accumulator + staging

        fitting = 1 + spare // needs.per_row  # the minimum has room for one
        chunk = _chunk_rows(fitting, target.numel(), is_cpu=weight.is_cpu)
        scratch += chunk * needs.scratch_per_row
        return _Job(smoothing, ignore_index, tiling, chunk, scratch, by_classes)

    def run(
        self, inputs: tuple[Any, ...], scale: Tensor | None, wanted: tuple[bool, ...]
    ) -> tuple[Tensor, _Grads]:
        """Return each row's loss and, if each row's `scale` is given, the `wanted` gradients."""
        hidden, weight = inputs[:2]
        exact = torch.promote_types(weight.dtype, torch.float32)
        weight_dtype = weight.dtype if self.by_classes else exact
        dtypes = (hidden.dtype, weight_dtype, exact)
        grads: _Grads = []
        for like, dtype, is_wanted in zip(inputs, dtypes, wanted, strict=False):
            if scale is not None and is_wanted:
                grads.append(like.new_zeros(like.shape, dtype=dtype))
            else:
                grads.append(None)
        return self.run_into(inputs, scale, grads), grads

    def run_into(self, inputs: tuple[Any, ...], scale: Tensor | None, grads: _Grads) -> Tensor:
        """Return each row's loss, and put the gradients in the existing buffers `grads`."""
        hidden, weight, bias, target = inputs
        hidden_grad, weight_grad, bias_grad = grads
        later_grad = None  # the weight's, if a second pass fills it
        if self.by_classes:
            later_grad = weight_grad
            weight_grad = None
        loss = ChunkedLoss(
            _as_weight(weight, weight_grad, weight.dtype),
            None if bias is None else _as_weight(bias, bias_grad, weight.dtype),
            self.smoothing,
            self.ignore_index,
            self.chunk_rows,
        )
        rows = hidden.reshape(-1, weight.shape[1])
        target = target.reshape(-1).long()
        rows_grad = None if hidden_grad is None else hidden_grad.view(rows.shape)
        log_totals = None
        if later_grad is not None:
            log_totals = rows.new_empty(len(rows), dtype=torch.float32)
        with (
            workspace(weight.device).borrow(self.scratch_bytes) as scratch,
            torch.autocast(weight.device.type, enabled=False),
        ):
            compute = Compute(Arena(scratch), weight.dtype, self.tiling)
            losses = loss(rows, target, compute, scale, rows_grad, log_totals)
            if later_grad is not None:
                assert scale is not None and log_totals is not None
                block, chunk_rows = self._tile(*weight.shape)
                loss = replace(loss, chunk_rows=chunk_rows)
                grad_of = loss.weight_grad(rows, target, scale, log_totals, compute)
                for classes in spans(len(weight), block):
                    with compute.arena.frame():
                        later_grad[classes] = grad_of(classes)
        return losses

    def _tile(self, classes: int, width: int) -> tuple[int, int]:
        """Return the classes and the rows in a tile of `by_classes`. Each has half the scratch."""
        half = (self.scratch_bytes - _PADDING_BYTES) // 2
        input_bytes = 2 * width  # of one row, in half precision
        most_in_a_block = half // (_CLASS_BYTES * width)
        most_in_a_row = (half - input_bytes) // _LOGIT_BYTES
        block = max(1, min(classes, most_in_a_block, most_in_a_row))
        row_bytes = _LOGIT_BYTES * block + input_bytes
        return block, max(1, min(half // row_bytes, self.chunk_rows))


def _as_weight(value: Tensor, grad: Tensor | None, dtype: torch.dtype) -> Weight:
    operand = value.contiguous().to(dtype)
    if grad is None:
        grad = value.new_empty(0)  # the mark of a weight that needs no gradient
    return Weight(value, operand, grad)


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
            counted = int((target != job.ignore_index).sum())
            ctx.factor /= max(1, counted)
        eager = eager and any(ctx.needs_input_grad)
        factor = torch.tensor(ctx.factor, dtype=torch.float64, device=hidden.device)
        scale = factor.expand(target.numel()) if eager else None
        losses, grads = job.run(inputs, scale, ctx.needs_input_grad[3:])
        ctx.grads = grads if eager else None
        if reduction == "none":
            return losses.view(target.shape)
        loss: Tensor = losses.sum() * ctx.factor
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        if ctx.grads is not None:
            grads = [None if each is None else each.mul_(grad) for each in ctx.grads]
            ctx.grads = None
        else:
            *_, target = inputs
            scale = (grad * ctx.factor).expand(target.shape).reshape(-1)
            _, grads = ctx.job.run(inputs, scale, ctx.needs_input_grad[3:])
        return (None, None, None, *grads, None)
