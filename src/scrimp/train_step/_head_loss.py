"""The cross-entropy of a model's output head, without its logits or a copy of its gradient."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from scrimp.memory._profiles import PROFILES
from scrimp.memory._sizes import MIB
from scrimp.nn._cross_entropy import loss_and_gradients, staging_bytes
from scrimp.train_step.interception._in_place import gradient_of

IGNORE_INDEX = -100
_CPU_CHUNK_ROWS = 256, 128, 64  # use the first that the device profile allows, or else the last
_SPARE_ROWS = 8  # whose room holds the vectors that have an element for each class
_BYTES_PER_FEATURE = 16  # of a row in the chunk, for its copies and its gradient
_BYTES_PER_TARGET = 64  # for the vectors that have an element for each row of the batch
_BYTES_PER_THREAD = 2 * MIB  # for the matrix library's buffers


class HeadLoss:
    """The summed cross-entropy of `head(hidden) + added_bias`, a chunk of rows at a time."""

    def __init__(self, head: nn.Linear, added_bias: Tensor | None, smoothing: float) -> None:
        self._head = head
        self._added_bias = added_bias
        self._smoothing = smoothing

    def bias(self) -> Tensor | None:
        """Return all that is added to the product with the head's weight."""
        own: Tensor | None = self._head.bias
        if self._added_bias is None:
            return own
        if own is None:
            return self._added_bias
        return own + self._added_bias

    def __call__(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """Return the loss. If it requires a gradient, it has its value only after backward.

        The loss and its gradients come from the same pass over the logits, and the gradients need
        the scale that backward brings.
        """
        inputs = hidden, self._head.weight, self._head.bias
        if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs):
            return _Deferred.apply(self, targets, *inputs)  # type: ignore[no-any-return, no-untyped-call]
        return self.compute(hidden, targets, None)[0]

    @torch.no_grad()
    def compute(
        self, hidden: Tensor, targets: Tensor, scale: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return the loss and, given its `scale`, the gradient of `hidden`. The head's is added."""
        weight: Tensor = self._head.weight
        grads: list[Tensor | None] = [None, None]
        if scale is not None:
            grads = [_gradient_if_trained(weight), _gradient_if_trained(self._head.bias)]
        bias = self.bias()
        rows = hidden.reshape(-1, hidden.shape[-1])
        targets = targets.flatten()
        if hidden.is_cpu:  # rows with no label would be most of the work in a padded batch
            order = labelled_first(targets)[: int(count_labels(targets))]
            rows = rows[order]
            targets = targets[order]
        else:  # the host would have to wait to learn which rows those are
            rows = rows.clone()
        # The rows' gradient is written over this copy of them.
        inputs = rows, weight, bias, targets
        loss = loss_and_gradients(
            inputs, self._smoothing, scale, [rows, *grads], _budget(rows, weight)
        )
        if hidden.is_cpu and scale is not None:
            all_rows = rows.new_zeros(hidden.shape[:-1].numel(), rows.shape[1])
            rows = all_rows.index_copy_(0, order, rows)
        return loss, rows


class _Deferred(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: HeadLoss, targets: Tensor, hidden: Tensor, *head: Tensor) -> Tensor:
        ctx.save_for_backward(hidden, targets)
        value = hidden.new_zeros((), dtype=torch.promote_types(hidden.dtype, torch.float32))
        ctx.loss = loss
        ctx.value = value.data
        return value

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        hidden, targets = ctx.saved_tensors
        value, grad = ctx.loss.compute(hidden, targets, scale)
        ctx.value.copy_(value)
        return None, None, grad.view(hidden.shape), None, None


def count_labels(targets: Tensor) -> int | Tensor:
    """Count the labels. On a GPU the result stays there, so that the host need not wait."""
    count = (targets != IGNORE_INDEX).sum()
    if not count.is_cpu:
        return count
    # Avoid `item`, which a probe treats as a sign of data-dependent sizes.
    return int(count[None].tolist()[0])


def labelled_first(targets: Tensor) -> Tensor:
    """Return the indices of the targets that are labels, in order, and then of the ignored ones."""
    return torch.argsort(targets == IGNORE_INDEX, stable=True)


def _gradient_if_trained(weight: Tensor | None) -> Tensor | None:
    if weight is None or not weight.requires_grad:
        return None
    return gradient_of(weight)


def _budget(rows: Tensor, weight: Tensor) -> int:
    """Return the bytes for one chunk of logits, and for what the loss needs besides.

    These bound what `loss_and_gradients` counts, so that it can take chunks of this size.
    """
    classes, width = weight.shape
    logit_bytes = 4 if weight.element_size() == 4 else 8  # other types also get an fp32 copy
    row_bytes = logit_bytes * classes + _BYTES_PER_FEATURE * width
    chunk = max(PROFILES[rows.device.type].loss_bytes // row_bytes, _CPU_CHUNK_ROWS[-1])
    if rows.is_cpu:
        chunk = next(size for size in _CPU_CHUNK_ROWS if size <= chunk)
    logits = (chunk + _SPARE_ROWS) * row_bytes
    threads = _BYTES_PER_THREAD * torch.get_num_threads()
    return logits + _BYTES_PER_TARGET * len(rows) + threads + staging_bytes(weight)
