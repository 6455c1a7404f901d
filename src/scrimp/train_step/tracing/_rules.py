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
_PADDING = re.compile(r"_pad(\d)d")  # with the number of last dimensions that it pads
# These may mix elements along every dimension but the first.
_BATCH_FIRST = re.compile(
    r"convolution|pool|upsample|attention|group_norm|grid_sampler|im2col|col2im|shuffle|"
    r"affine_grid|multi_margin_loss|_fused_(lstm|gru)_cell"
)
# These mix elements only along the last two dimensions.
_ON_MATRICES = re.compile(r"tril|triu|_?linalg_(?!vector_norm|cross)\w+")
# The dimensions of each matrix product's operands and result, as `einsum` would name them.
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
    padding = _PADDING.search(name)
    if padding:
        return lambda op: _mixing_last(op, int(padding[1]))
    if _BATCH_FIRST.search(name):
        return _batch_first
    if _ON_MATRICES.fullmatch(name):
        return lambda op: _mixing_last(op, 2)
    if takes(func, "normalized_shape"):
        return lambda op: _mixing_last(op, len(op["normalized_shape"]))
    if takes(func, "dim") or takes(func, "dims"):
        return _along_dims
    return _mixing


def is_blank(op: Operation) -> bool:
    """Return whether the results use none of the operands' values."""
    # `normal` may be given tensors to draw around.
    has_a_mean = isinstance(op.given.get("mean"), Tensor)
    has_a_spread = isinstance(op.given.get("std"), Tensor)
    return rule_for(op.func) is _blank and not has_a_mean and not has_a_spread


def _blank(op: Operation) -> Dependence:
    return None if is_blank(op) else pointwise(op)


def _mixing(op: Operation) -> Dependence:
    """Only what depends on a single row is safe."""
    found = _of_all_operands(op)
    if isinstance(found, Along) and found.dim is not None:
        return Crossed()
    return found


def _of_all_operands(op: Operation) -> Dependence:
    return joined(_of_all_elements(op, tensor) for tensor in op.dependent)


def _of_all_elements(op: Operation, tensor: Tensor) -> Dependence:
    return aligned(op, tensor, tensor.dim())


def _mixing_last(op: Operation, count: int) -> Dependence:
    """The operator mixes the elements along its last `count` dimensions."""
    found = _of_all_operands(op)
    if isinstance(found, Along) and found.dim is not None:
        ndim = op.dependent[0].dim()
        if found.dim in range(ndim - count, ndim):
            return Crossed()
    return found


def _batch_first(op: Operation) -> Dependence:
    has_rows_in_weights = op.dependence(op.given.get("weight")) is not None
    if has_rows_in_weights:
        return _mixing(op)
    return _mixing_last(op, op.dependent[0].dim() - 1)


def _batch_norm(op: Operation) -> Dependence:
    """Instance norm comes here too, with its rows among the channels."""
    found = joined(op.dependence(op.given.get(name)) for name in ("input", "grad_out"))
    is_among_channels = isinstance(found, Along) and found.dim in (1, None)
    is_training = _takes_statistics(op)
    if is_training and "backward" not in op.name:  # the schema does not say that it writes these
        for statistic in tensors_in([op.given.get("running_mean"), op.given.get("running_var")]):
            op.facts.write(statistic, Crossed("in a running statistic"))
    if is_training and not is_among_channels:
        return Crossed("in BatchNorm's statistics")
    if op.dependence(op["weight"]) is not None:
        return _mixing(op)
    return found


def _takes_statistics(op: Operation) -> bool:
    """The forms of batch norm say so in an argument, of either name, or else in their own name."""
    for name in ("training", "train"):
        if name in op.given:
            return bool(op[name])
    return "no_training" not in op.name


def _dims_of(op: Operation, ndim: int) -> list[int]:
    """Return the dimensions that an operator is given, counted from the start. None means all."""
    dims = op.given.get("dim", op.given.get("dims"))
    if dims is None or dims == []:
        return list(range(ndim))
    if isinstance(dims, int):
        dims = [dims]
    return [dim % max(1, ndim) for dim in dims]


def _along_dims(op: Operation) -> Dependence:
    """The operator mixes the elements along the dimensions that it is given, and may drop them."""
    ndim = op.operands[0].dim()
    if any(tensor.dim() != ndim for tensor in op.dependent):
        return _mixing(op)
    found = _of_all_operands(op)
    if not isinstance(found, Along) or found.dim is None:
        return found
    dims = _dims_of(op, ndim)
    if found.dim in dims:
        return Crossed()
    keeps_its_dims = op.result.dim() == ndim
    if keeps_its_dims:
        return found
    drops_its_dims = op.result.dim() == ndim - len(dims)
    if not drops_its_dims:
        return Crossed()
    dropped_before = [dim for dim in dims if dim < found.dim]
    return found.moved(found.dim - len(dropped_before))


def _sum(op: Operation) -> Dependence:
    x = op["self"]
    found = op.dependence(x)
    if not isinstance(found, Along | Summed):
        return found
    is_over_rows = isinstance(found, Summed) or found.dim in _dims_of(op, x.dim())
    if not is_over_rows and op.result.dim():
        return _along_dims(op)
    terms = x.numel() // op.result.numel()
    gain = 1 / terms if op.name == "mean" else 1
    return as_sum(found, x.numel()).times(gain)


def _product(op: Operation) -> Dependence:
    """Rows stay apart in a dimension that the result keeps, and are summed in one that it lacks."""
    letters = _PRODUCTS[op.name]
    kept: list[Dependence] = []
    contracted: list[Dependence] = []
    factors = [name for name in letters if name != "result"]
    for name in factors:
        found = _of_all_elements(op, op[name])
        if not isinstance(found, Along) or found.dim is None:
            kept.append(found)
            continue
        letter = letters[name][found.dim]
        if letter in letters["result"]:
            kept.append(found.moved(letters["result"].index(letter)))
        else:
            contracted.append(found.moved(0))
    has_a_bias = "self" not in factors
    if has_a_bias:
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
    sums = [found for found in map(op.dependence, parts) if isinstance(found, Summed)]
    if sums and len(sums) == len(op.dependent):
        return added(sums)
    pieces = [_as_piece(op, tensor, dim) for tensor in parts]
    runs = []
    for tensor, piece in zip(parts, pieces, strict=True):
        size = 1 if op.name == "stack" else tensor.shape[dim]
        if piece is None:
            runs.append(Along(dim, np.array([NO_ROW]), size))
        elif isinstance(piece, Along) and piece.dim in (dim, None):
            runs.append(Along(dim, piece.labels, size // len(piece.labels)))
        else:  # the rows are not in the dimension that grows
            return joined(pieces)
    return _end_to_end(runs, dim)


def _as_piece(op: Operation, part: Tensor, dim: int) -> Dependence:
    """Return a part's dependence in the dimensions of the result, to which `stack` adds `dim`."""
    found = _of_all_elements(op, part)
    if op.name != "stack" or not isinstance(found, Along):
        return found
    if found.dim is not None and found.dim >= dim:
        return found.moved(found.dim + 1)
    return found


def _end_to_end(runs: list[Along], dim: int) -> Dependence:
    repeat = math.gcd(*(run.repeat for run in runs))
    if sum(run.size for run in runs) // repeat > MOST_LABELS:
        return Crossed()
    labels = np.concatenate([run.labels_for_each(repeat) for run in runs])
    return Along(dim, labels, repeat)


def _tiled(op: Operation) -> Dependence:
    found = aligned(op, op["self"], op.result.dim())
    if isinstance(found, Along) and found.dim is not None:
        return Along(found.dim, np.tile(found.labels, op["repeats"][found.dim]), found.repeat)
    return found


def _padded(op: Operation) -> Dependence:
    found = _of_all_elements(op, op["self"])
    if not isinstance(found, Along) or found.dim is None:
        return found
    # `pad` has two numbers for each dimension, from the last, and may leave the first ones out.
    place = 2 * (op.result.dim() - 1 - found.dim)
    padding = op["pad"][place : place + 2]
    if not any(padding):
        return found
    before, after = padding
    if min(before, after) < 0 or found.size > MOST_LABELS:
        return Crossed()
    labels = np.pad(found.labels_for_each(1), (before, after), constant_values=NO_ROW)
    return Along(found.dim, labels)


def _on_the_diagonal(op: Operation) -> Dependence:
    """The rule for `diag_embed`, whose dimensions may count from either end."""
    ndim = op.result.dim()
    dims = {op["dim1"], op["dim2"]}
    are_last = dims in ({-2, -1}, {ndim - 2, ndim - 1})
    if are_last:
        return _mixing_last(op, 1)
    return _mixing(op)


def _looked_up(op: Operation) -> Dependence:
    """The rule for operators that look each element up in a table."""
    x = op.given.get("elements", op.given.get("self"))
    if all(tensor is x for tensor in op.dependent):
        return op.dependence(x)
    has_a_table_for_each_row = op.name == "searchsorted" and op["sorted_sequence"].dim() > 1
    if has_a_table_for_each_row:
        return _mixing_last(op, 1)
    return _mixing(op)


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
    "multinomial": lambda op: _mixing_last(op, 1),
}
