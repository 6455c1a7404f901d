"""Fused operators, written as simpler ones through which the rows flow in the same way.

Their results are ghosts, so only the flow and the shapes have to be right, and not the values.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from scrimp.memory._operators import is_mutable
from scrimp.train_step.interception._recurrent import RnnCall
from scrimp.train_step.tracing._operation import Operation

# ATen's codes for a loss's `reduction`.
_NONE = 0
_MEAN = 1
_MASKS = (torch.bool, torch.uint8)  # an index of these types selects, and does not number
_ELEMENTWISE_LOSSES = [
    "mse_loss",
    "smooth_l1_loss",
    "huber_loss",
    "soft_margin_loss",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "multi_margin_loss",
]


def _elementwise_loss(op: Operation) -> Any:
    if op["reduction"] == _NONE:
        return NotImplemented
    each = op.call_with(reduction=_NONE)
    if op["reduction"] == _MEAN:
        return each.mean()
    return each.sum()


def _class_loss(op: Operation) -> Any:
    scores = op["self"]
    target = op["target"]
    weights = op["weight"]
    if op.has_values(scores):
        return NotImplemented
    shares = target != op["ignore_index"]
    if weights is not None:
        if op["reduction"] == _MEAN:
            # A class that is rare, and weighs more, shows only in the batches that have it.
            op.findings.note_use_of_values()
        shares = shares * weights[target * shares]  # an ignored label looks up class 0
    class_dim = min(1, scores.dim() - 1)
    each = scores.sum(class_dim) * shares
    total = shares.sum()
    if op["reduction"] != _NONE:
        each = each.sum()
    if op["reduction"] == _MEAN:
        each = each / total
    return each.to(scores.dtype), total.to(scores.dtype)


def _class_loss_gradient(op: Operation) -> Any:
    scores = op["self"]
    target = op["target"]
    if op.has_values(scores):
        return NotImplemented
    each = op["grad_output"] * (target != op["ignore_index"])
    if op["reduction"] == _MEAN:
        each = each / op["total_weight"]
    class_dim = min(1, each.dim())
    return each.unsqueeze(class_dim) * torch.ones_like(scores)


def _select_gradient(op: Operation) -> Any:
    out = op["grad_output"].new_zeros(op["input_sizes"])
    out.select(op["dim"], op["index"]).copy_(op["grad_output"])
    return out


def _distances(op: Operation) -> Any:
    if op.has_values(op["x1"]) and op.has_values(op["x2"]):
        return NotImplemented
    return op["x1"].sum(-1, keepdim=True) * op["x2"].sum(-1).unsqueeze(-2)


def _with_masks_as_indices(op: Operation) -> Any:
    """The rules for indexing know only numbers."""
    indices = op["indices"]
    if not any(map(_is_a_mask, indices)):
        return NotImplemented
    sets_one_value = "values" in op.given and op["values"].numel() == 1 and not op["accumulate"]
    if sets_one_value and len(indices) == 1:
        return _masked_fill(op, indices[0])
    numbers: list[Tensor | None] = []
    for index in indices:
        if _is_a_mask(index):
            numbers.extend(index.nonzero().unbind(1))
        else:
            numbers.append(index)
    return op.call_with(indices=numbers)


def _is_a_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in _MASKS


def _masked_fill(op: Operation, mask: Tensor) -> Any:
    """`x[mask] = value` is pointwise, so the mask's values do not matter."""
    x = op["self"]
    trailing = [1] * (x.dim() - mask.dim())
    mask = mask.view(*mask.shape, *trailing)
    fill = x.masked_fill_ if is_mutable(op.func) else x.masked_fill
    return fill(mask.bool(), op["values"].reshape(()))


def _masked_select(op: Operation) -> Any:
    x, mask = torch.broadcast_tensors(op["self"], op["mask"])  # type: ignore[no-untyped-call]
    return torch.ops.aten.index(x, [mask])


def _pack(op: Operation) -> Any:
    x = op["input"].transpose(0, 1) if op["batch_first"] else op["input"]
    if not op.has_values(op["lengths"]):
        return NotImplemented
    lengths = op.values(op["lengths"])
    is_running = lengths > np.arange(lengths.max())[:, None]
    places = [_constant(each) for each in is_running.nonzero()]
    return torch.ops.aten.index(x, places), _constant(is_running.sum(1))


def _constant(values: Any) -> Tensor:
    """`torch.from_numpy` would pass for the batch's own data."""
    tensor = torch.empty(len(values), dtype=torch.long, device="cpu")
    tensor.numpy()[:] = values
    return tensor


REWRITES: dict[str, Callable[[Operation], Any]] = {
    **dict.fromkeys(_ELEMENTWISE_LOSSES, _elementwise_loss),
    **dict.fromkeys(["nll_loss_forward", "nll_loss2d_forward"], _class_loss),
    **dict.fromkeys(["index", "index_put"], _with_masks_as_indices),
    **dict.fromkeys(["nll_loss_backward", "nll_loss2d_backward"], _class_loss_gradient),
    "select_backward": _select_gradient,
    "_cdist_forward": _distances,
    "masked_select": _masked_select,
    "_pack_padded_sequence": _pack,
}


def recurrent(*args: Any) -> tuple[Tensor, ...]:
    """Stand in for torch's RNNs, which each device runs with other operators."""
    call = RnnCall.of(args)
    learned = call.weights[0].sum().to(call.x.dtype)
    x = call.x.sum(-1, keepdim=True) + learned
    first = sum(state.sum((0, 2)) for state in call.states)[:, None]  # type: ignore[index]
    if call.batch_sizes is not None:  # its first time step has every sequence
        last = x[: len(first)] + first
    else:
        time = 1 if call.is_batch_first else 0
        x = x.cumsum(time) + first.unsqueeze(time)
        last = x.select(time, -1)
    directions = 2 if call.is_bidirectional else 1
    width = call.states[0].shape[2] * directions
    finals = (last.expand(state.shape).contiguous() for state in call.states)
    return x.expand(*x.shape[:-1], width).contiguous(), *finals


def ctc_loss(log_probs: Tensor, *args: Any, reduction: str = "mean", **options: Any) -> Tensor:
    """Its targets may be concatenated, and belong to their rows by their lengths alone."""
    each = log_probs.sum((0, -1))
    return {"none": each, "sum": each.sum(), "mean": each.mean()}[reduction]


def bilinear(first: Tensor, second: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.linear(first, weight.sum(2), bias) * second.sum(-1, keepdim=True)


def embedding_bag(
    ids: Tensor, weight: Tensor, offsets: Tensor | None = None, **options: Any
) -> Tensor:
    vectors = F.embedding(ids, weight)
    gains = options.get("per_sample_weights")
    if gains is not None:
        vectors = vectors * gains[..., None]
    if offsets is None:
        return vectors.sum(1)
    starts = np.array(offsets.tolist())
    bags = len(starts)
    if options.get("include_last_offset"):
        bags -= 1
    owners = np.searchsorted(starts[:bags], np.arange(len(ids)), "right") - 1
    totals = vectors.new_zeros(bags, vectors.shape[1])
    return totals.index_add(0, _constant(owners).to(ids.device), vectors)
