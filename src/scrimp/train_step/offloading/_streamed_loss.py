"""The cross-entropy of an output head that is taken a slice of the vocabulary at a time."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from scrimp.errors import InputError
from scrimp.memory._profiles import PROFILES
from scrimp.ops._geometry import spans
from scrimp.train_step._head_form import HeadForm
from scrimp.train_step._head_loss import IGNORE_INDEX, count_labels, labelled_first
from scrimp.train_step.interception._in_place import gradient_of
from scrimp.train_step.offloading._stream import Stream
from scrimp.train_step.offloading._streamed_calls import add_product


class Slices(Protocol):
    """A source of a weight's rows, and a place for their gradients. A `Stream` is one."""

    def dtype_of(self, weight: Tensor) -> torch.dtype: ...

    def row_slices(self, matrix: Tensor) -> Iterator[tuple[slice, Tensor]]: ...

    def add_rows(self, matrix: Tensor, rows: slice, values: Tensor) -> None: ...


class _ResidentSlices:
    """The `Slices` of weights that are in memory."""

    def dtype_of(self, weight: Tensor) -> torch.dtype:
        return weight.dtype

    def row_slices(self, matrix: Tensor) -> Iterator[tuple[slice, Tensor]]:
        height = max(1, PROFILES[matrix.device.type].slice_elements // matrix.shape[1])
        return ((rows, matrix.detach()[rows]) for rows in spans(len(matrix), height))

    def add_rows(self, matrix: Tensor, rows: slice, values: Tensor) -> None:
        gradient_of(matrix)[rows] += values


class Head(NamedTuple):
    """The logits are `F.linear(hidden, weight, bias)`, in the given `form`."""

    weight: Tensor
    bias: Tensor | None
    form: HeadForm
    slices: Slices


# Is shown the logits of some rows and some classes.
Observer = Callable[[slice, slice, Tensor], None]


def slices_for(weight: Tensor, stream: Stream | None) -> Slices:
    return stream if stream and id(weight) in stream.data else _ResidentSlices()


def labelled(hidden: Tensor, targets: Tensor, head: Head) -> tuple[Tensor, Tensor, Tensor]:
    """Return the places of the targets that are not ignored, their hidden states and themselves."""
    rows = hidden.reshape(-1, hidden.shape[-1])
    targets = targets.flatten()
    order = labelled_first(targets)[: int(count_labels(targets.cpu()))]
    rows = rows.index_select(0, order).to(head.slices.dtype_of(head.weight))
    labels = targets[order].long()
    classes = len(head.weight)
    wrong = [label for label in labels.tolist() if not 0 <= label < classes]
    if wrong:
        raise InputError(
            f"The label {wrong[0]} is neither a class from 0 to {classes - 1} nor {IGNORE_INDEX}."
        )
    return order, rows, labels


def token_losses(
    hidden: Tensor, targets: Tensor, head: Head, smoothing: float, observe: Observer | None = None
) -> Tensor:
    """Return each row's cross-entropy.

    Keeps: `hidden` and a log-sum-exp for each row. Backward computes the logits again.
    """
    weight, bias, form, slices = head
    with torch.autocast(hidden.device.type, enabled=False):
        return _CrossEntropy.apply(hidden, weight, bias, targets, smoothing, form, slices, observe)  # type: ignore[no-any-return, no-untyped-call]


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        smoothing: float,
        form: HeadForm,
        stream: Slices,
        observe: Observer | None,
    ) -> Tensor:
        expected = hidden.new_zeros(len(hidden), dtype=_exact(hidden))  # the targets' logits
        total = torch.full_like(expected, -math.inf)
        for classes, values in stream.row_slices(weight):
            places, is_here = _places(targets, classes)
            for rows, logits in _tiles(hidden, values, bias, classes, form):
                if observe:
                    observe(rows, classes, logits)
                picked = logits.gather(1, places[rows, None])[:, 0]
                expected[rows] += (1 - smoothing) * picked.where(is_here[rows], 0)
                if smoothing:
                    expected[rows] += smoothing / len(weight) * logits.sum(1)
                total[rows] = torch.logaddexp(total[rows], logits.logsumexp(1))
        ctx.save_for_backward(hidden, bias, targets, total)
        ctx.weight = weight
        ctx.smoothing = smoothing
        ctx.form = form
        ctx.stream = stream
        return total - expected

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        hidden, bias, targets, total = ctx.saved_tensors
        weight = ctx.weight
        smoothing = ctx.smoothing
        form = ctx.form
        stream = ctx.stream
        wants_hidden, wants_weight, wants_bias, *_ = ctx.needs_input_grad
        hidden_grad = torch.zeros_like(hidden, dtype=total.dtype) if wants_hidden else None
        bias_grad = torch.zeros_like(bias, dtype=total.dtype) if wants_bias else None
        for classes, values in stream.row_slices(weight):
            places, is_here = _places(targets, classes)
            weight_grad = torch.zeros_like(values, dtype=total.dtype) if wants_weight else None
            for rows, logits in _tiles(hidden, values, bias, classes, form):
                slope = form.slope(logits)
                grad = logits.sub_(total[rows, None]).exp_()
                if smoothing:
                    grad -= smoothing / len(weight)
                hits = is_here[rows, None].to(grad.dtype) * (smoothing - 1)
                grad.scatter_add_(1, places[rows, None], hits).mul_(scale[rows, None] * slope)
                if bias_grad is not None:
                    bias_grad[classes] += grad.sum(0)
                grad = grad.to(hidden.dtype)
                if hidden_grad is not None:
                    add_product(hidden_grad[rows], grad, values)
                if weight_grad is not None:
                    add_product(weight_grad, grad.T, hidden[rows])
            if weight_grad is not None:
                stream.add_rows(weight, classes, weight_grad)
        return hidden_grad, None, bias_grad, None, None, None, None, None


def _tiles(
    hidden: Tensor, values: Tensor, bias: Tensor | None, classes: slice, form: HeadForm
) -> Iterator[tuple[slice, Tensor]]:
    """Yield the logits of some classes in fp32 or better, for as many rows as fill a slice."""
    size = max(1, PROFILES[hidden.device.type].slice_elements // len(values))
    for start in range(0, len(hidden), size):
        rows = slice(start, start + size)
        logits = F.linear(hidden[rows], values).to(_exact(hidden))
        if bias is not None:
            logits.add_(bias[classes])
        yield rows, form.applied_to(logits)


def _places(targets: Tensor, classes: slice) -> tuple[Tensor, Tensor]:
    """Return a valid place among `classes` for each target, and whether it is the right one."""
    places = targets.clamp(classes.start, classes.stop - 1)
    return places - classes.start, places == targets


def _exact(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)
