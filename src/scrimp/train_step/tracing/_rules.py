"""How the rows of an operator's operands reach its results. An unknown operator mixes them."""

import math
import re
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from torch import Tensor

from scrimp.memory._operators import is_pointwise, name_of, takes
from scrimp.train_step.tracing import _indexing
from scrimp.train_step.tracing._dependence import (
    MOST_LABELS,
    NO_ROW,
    Along,
    Crossed,
    Dependence,
    Summed,
    added,
    as_sum,
    joined,
)
from scrimp.train_step.tracing._operation import Operation
from scrimp.train_step.tracing._pointwise import aligned, pointwise
from scrimp.utils._pytree import tensors_in

Rule = Callable[[Operation], Dependence]

# These take only a shape, a type or a device from their operand.
_BLANK = re.compile(r"new_\w+|\w+_like|normal|uniform|exponential|random")
# Pointwise operators that torch does not tag so.
_POINTWISE = re.compile(
    r"_to_copy|copy|fill|zero|_pin_memory|masked_fill|floor_divide|complex|polar|bernoulli|"
    r"native_dropout|_prelu_kernel|log_sigmoid_forward|rrelu_with_noise|__\w+__|"
    r"fake_quantize_per_tensor\w+|"
    r"(elu|gelu|hardsigmoid|hardswish|hardtanh|leaky_relu|mish|silu|softplus|threshold)(_backward)?|"
    r"(mse|smooth_l1|huber|soft_margin)_loss|binary_cross_entropy(_with_logits)?"
)
_BATCH_FIRST = re.compile(
    r"convolution|pool|upsample|attention|group_norm|grid_sampler|im2col|col2im|shuffle|"
    r"affine_grid|multi_margin_loss|_fused_(lstm|gru)_cell"
)
_ON_MATRICES = re.compile(r"tril|triu|_?linalg_(?!vector_norm|cross)\w+")
_PRODUCTS = {
    "mm": {"self": "ik", "mat2": "kj", "result": "ij"},
    "addmm": {"mat1": "ik", "mat2": "kj", "result": "ij"},
    "bmm": {"self": "bik", "mat2": "bkj", "result": "bij"},
    "baddbmm": {"batch1": "bik", "batch2": "bkj", "result": "bij"},
    "mv": {"self": "ik", "vec": "k", "result": "i"},
    "addmv": {"mat": "ik", "vec": "k", "result": "i"},
    "dot": {"self": "k", "tensor": "k", "result": ""},
}


@cache
def rule_for(func: Any) -> Rule:
    name = name_of(func)
    if name in _BY_NAME:
        return _BY_NAME[name]
    if name in _PRODUCTS:
        return _product
    if _BLANK.fullmatch(name) and not is_pointwise(func):
        return _blank
    if _POINTWISE.fullmatch(name) or is_pointwise(func):
        return pointwise
    if "batch_norm" in name:
        return _batch_norm
    if padding := re.search(r"_pad(\d)d", name):
        return lambda op: _apart_from(op, range(-int(padding[1]), 0))
    if _BATCH_FIRST.search(name):
        return _batch_first
    if _ON_MATRICES.fullmatch(name):
        return lambda op: _apart_from(op, range(-2, 0))
    if takes(func, "normalized_shape"):
        return lambda op: _apart_from(op, range(-len(op["normalized_shape"]), 0))
    if takes(func, "dim") or takes(func, "dims"):
        return _along_dims
    return _mixing


def is_blank(op: Operation) -> bool:
    """Return whether the results use none of the operands' values."""
    has_a_mean = isinstance(op.given.get("mean"), Tensor) or isinstance(op.given.get("std"), Tensor)
    return rule_for(op.func) is _blank and not has_a_mean


def _blank(op: Operation) -> Dependence:
    return None if is_blank(op) else pointwise(op)


def _mixing(op: Operation) -> Dependence:
    """Only what depends on a single row is safe."""
    found = joined(_of_all_elements(op, tensor) for tensor in op.dependent)
    return Crossed() if isinstance(found, Along) and found.dim is not None else found


def _of_all_elements(op: Operation, tensor: Tensor) -> Dependence:
    return aligned(op, tensor, tensor.dim())


def _apart_from(op: Operation, dims: range) -> Dependence:
    """The operator mixes the elements along `dims`, which count from the end."""
    found = joined(_of_all_elements(op, tensor) for tensor in op.dependent)
    if isinstance(found, Along) and found.dim is not None:
        return Crossed() if found.dim - op.dependent[0].dim() in dims else found
    return found


def _batch_first(op: Operation) -> Dependence:
    has_rows_in_weights = op.dependence(op.given.get("weight")) is not None
    if has_rows_in_weights:
        return _mixing(op)
    return _apart_from(op, range(1 - op.dependent[0].dim(), 0))


def _batch_norm(op: Operation) -> Dependence:
    """Instance norm comes here too, with its rows among the channels."""
    found = joined(op.dependence(op.given.get(name)) for name in ("input", "grad_out"))
    is_among_channels = isinstance(found, Along) and found.dim in (1, None)
    is_training = op.given.get("training", op.given.get("train", "no_training" not in op.name))
    if is_training and "backward" not in op.name:  # the schema does not say that it writes these
        for statistic in tensors_in([op.given.get("running_mean"), op.given.get("running_var")]):
            op.facts.write(statistic, Crossed("in a running statistic"))
    if is_training and not is_among_channels:
        return Crossed("in BatchNorm's statistics")
    return _mixing(op) if op.dependence(op["weight"]) else found


def _dims_of(op: Operation, ndim: int) -> list[int]:
    dims = op.given.get("dim", op.given.get("dims"))
    if dims is None or dims == []:
        return list(range(ndim))
    return [dim % max(1, ndim) for dim in ([dims] if isinstance(dims, int) else dims)]


def _along_dims(op: Operation) -> Dependence:
    """The operator mixes the elements along the dimensions that it is given, and may drop them."""
    ndim = op.operands[0].dim()
    if any(tensor.dim() != ndim for tensor in op.dependent):
        return _mixing(op)
    found = joined(_of_all_elements(op, tensor) for tensor in op.dependent)
    if not isinstance(found, Along) or found.dim is None:
        return found
    dims = _dims_of(op, ndim)
    if found.dim in dims or op.result.dim() not in (ndim, ndim - len(dims)):
        return Crossed()
    dropped = sum(dim < found.dim for dim in dims) if op.result.dim() < ndim else 0
    return found.moved(found.dim - dropped)


def _sum(op: Operation) -> Dependence:
    x = op["self"]
    found = op.dependence(x)
    if not isinstance(found, Along | Summed):
        return found
    is_over_rows = isinstance(found, Summed) or found.dim in _dims_of(op, x.dim())
    if not is_over_rows and op.result.dim():
        return _along_dims(op)
    terms = x.numel() // op.result.numel()
    return as_sum(found, x.numel()).times(1 / terms if op.name == "mean" else 1)


def _product(op: Operation) -> Dependence:
    letters = _PRODUCTS[op.name]
    kept: list[Dependence] = []
    contracted: list[Dependence] = []
    for name in (name for name in letters if name != "result"):
        found = _of_all_elements(op, op[name])
        if not isinstance(found, Along) or found.dim is None:
            kept.append(found)
        elif (letter := letters[name][found.dim]) in letters["result"]:
            kept.append(found.moved(letters["result"].index(letter)))
        else:
            contracted.append(found.moved(0))
    if "self" not in letters:
        kept.append(aligned(op, op["self"], op.result.dim()))
    if not contracted:
        return joined(kept)
    terms = joined(contracted)
    if not isinstance(terms, Along) or any(kept):
        return Crossed()
    return as_sum(terms, terms.size * op.result.numel())


def _concatenated(op: Operation) -> Dependence:
    """The rule for `cat` and `stack`."""
    dim = op["dim"] % op.result.dim()
    parts = [tensor for tensor in op["tensors"] if tensor.numel()]
    found = [op.dependence(tensor) for tensor in parts]
    sums = [each for each in found if isinstance(each, Summed)]
    if sums and len(sums) == len(op.dependent):
        return added(sums)
    pieces = []
    for tensor in parts:
        own = _of_all_elements(op, tensor)
        if op.name == "stack" and isinstance(own, Along) and own.dim is not None:
            own = own.moved(own.dim + (own.dim >= dim))
        pieces.append(own)
    if not all(
        each is None or (isinstance(each, Along) and each.dim in (dim, None)) for each in pieces
    ):
        return joined(pieces)
    sizes = [1 if op.name == "stack" else tensor.shape[dim] for tensor in parts]
    runs = [_as_run(each, size) for each, size in zip(pieces, sizes, strict=True)]  # type: ignore[arg-type]
    repeat = math.gcd(*(run.repeat for run in runs))
    if sum(sizes) // repeat > MOST_LABELS:
        return Crossed()
    labels = np.concatenate([run.labels.repeat(run.repeat // repeat) for run in runs])
    return Along(dim, labels, repeat)


def _as_run(along: Along | None, size: int) -> Along:
    if along is None:
        return Along(0, np.array([NO_ROW]), size)
    return Along(0, along.labels, size // len(along.labels))


def _tiled(op: Operation) -> Dependence:
    found = aligned(op, op["self"], op.result.dim())
    if isinstance(found, Along) and found.dim is not None:
        return Along(found.dim, np.tile(found.labels, op["repeats"][found.dim]), found.repeat)
    return found


def _padded(op: Operation) -> Dependence:
    found = _of_all_elements(op, op["self"])
    if not isinstance(found, Along) or found.dim is None:
        return found
    place = 2 * (op.result.dim() - 1 - found.dim)
    before, after = [*op["pad"][place : place + 2], 0, 0][:2]
    if not before and not after:
        return found
    if min(before, after) < 0 or found.size > MOST_LABELS:
        return Crossed()
    labels = np.pad(found.labels.repeat(found.repeat), (before, after), constant_values=NO_ROW)
    return Along(found.dim, labels)


def _on_the_diagonal(op: Operation) -> Dependence:
    are_last = {op["dim1"] - op.result.dim(), op["dim2"] - op.result.dim()} == {-2, -1}
    are_last |= {op["dim1"], op["dim2"]} == {-2, -1}
    return _apart_from(op, range(-1, 0)) if are_last else _mixing(op)


def _looked_up(op: Operation) -> Dependence:
    """The rule for operators that look each element up in a table."""
    x = op.given.get("elements", op.given.get("self"))
    if all(tensor is x for tensor in op.dependent):
        return op.dependence(x)
    has_a_table_for_each_row = op.name == "searchsorted" and op["sorted_sequence"].dim() > 1
    return _apart_from(op, range(-1, 0)) if has_a_table_for_each_row else _mixing(op)


_BY_NAME: dict[str, Rule] = {
    **dict.fromkeys(["sum", "mean", "nansum"], _sum),
    **dict.fromkeys(["cat", "stack"], _concatenated),
    **dict.fromkeys(["bucketize", "isin", "searchsorted"], _looked_up),
    **dict.fromkeys(["index", "_unsafe_index", "index_select", "embedding"], _indexing.selected),
    **dict.fromkeys(["index_put", "index_add", "index_copy", "index_fill"], _indexing.put),
    **dict.fromkeys(["scatter", "scatter_add", "scatter_reduce"], _indexing.scattered),
    "embedding_renorm": lambda op: None,  # it changes a table's rows alike in any order
    "diag_embed": _on_the_diagonal,
    "repeat": _tiled,
    "constant_pad_nd": _padded,
    "gather": _indexing.gathered,
    "masked_scatter": _indexing.masked_scattered,
    "nonzero": _indexing.found_at,
    "repeat_interleave": _indexing.repeated,
    "multinomial": lambda op: _apart_from(op, range(-1, 0)),
}
