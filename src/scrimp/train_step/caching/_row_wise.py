"""Recognising the torch calls that treat each row of a tensor by itself, as pooling does.

Such a call on a module's output can go in parts with the module. Any other needs all the rows.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_ARITHMETIC = "add", "sub", "mul", "div", "truediv", "pow", "neg", "abs", "and", "or", "invert"
_COMPARISONS = "eq", "ne", "lt", "le", "gt", "ge"
_POINTWISE = {
    *(form.format(name) for name in _ARITHMETIC + _COMPARISONS for form in ("{}", "__{}__")),
    *(f"__r{name}__" for name in _ARITHMETIC),
    *("exp", "log", "sqrt", "rsqrt", "square", "tanh", "sigmoid", "relu", "gelu", "silu"),
    *("clamp", "clamp_min", "clamp_max", "maximum", "minimum", "masked_fill", "where"),
    *("clone", "contiguous", "detach", "float", "double", "half", "bfloat16", "long", "bool"),
}
_CASTS = {"to", "type_as"}  # their other operand only lends its type
_RESHAPES = {"view", "reshape", "flatten", "squeeze", "unsqueeze"}
# Where each of these takes the dimensions that it works along.
_DIM_POSITIONS = {
    **dict.fromkeys(("sum", "mean", "amax", "amin", "argmax", "logsumexp", "cumsum"), 1),
    **dict.fromkeys(("softmax", "log_softmax", "gather"), 1),
    **dict.fromkeys(("normalize", "norm", "take_along_dim"), 2),
}
_LOSSES = F.cross_entropy, F.nll_loss

IsDeferred = Callable[[Tensor], bool]


class RowWise(NamedTuple):
    """A call that can run on any rows. `with_rows` are the operands to cut, by their ids."""

    func: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    with_rows: set[int]


def as_row_wise(
    func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], rows: int, is_deferred: IsDeferred
) -> RowWise | None:
    """Return the call in a form that suits any of the `rows`, or None if it has no such form.

    The first dimension of a deferred tensor is a multiple of `rows`, and has them in order.
    """
    operands = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
    deferred = list(filter(is_deferred, operands))
    others = [each for each in operands if not is_deferred(each)]
    # Backward through one of those could not run once for each part.
    has_a_graph = any(each.requires_grad and not isinstance(each, nn.Parameter) for each in others)
    if not deferred or has_a_graph or kwargs.get("inplace") or "out" in kwargs:
        return None
    name = getattr(func, "__name__", "")
    x = deferred[0]
    if name in _POINTWISE and not (name == "where" and len(args) == 1):
        return _pointwise(RowWise(func, args, kwargs, set()), x, operands, deferred)
    if len(deferred) > 1 or not args or args[0] is not x:
        return None
    if name in _RESHAPES:
        return _reshape(func, args, kwargs, rows)
    if name in _CASTS or _works_inside_rows(func, name, args, kwargs):
        return RowWise(func, args, kwargs, {id(x)})
    is_along_others = name in _DIM_POSITIONS and _spares_rows(x, _dims(name, args, kwargs))
    if is_along_others and all(len(index) == len(x) for index in others):
        return RowWise(func, args, kwargs, set(map(id, operands)))
    if func in _LOSSES and kwargs["reduction"] == "none" and x.dim() > 1:
        return RowWise(func, args, kwargs, {id(x), id(args[1])})
    return None


def from_its_terms(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """Compute a sum or a mean of class losses from each row's, or return None for another call."""
    if func not in _LOSSES or kwargs["reduction"] == "none":
        return None
    targets = args[1]
    has_options = any(kwargs[name] is not None for name in ("weight", "size_average", "reduce"))
    if has_options or targets.is_floating_point():
        return None
    total: Tensor = func(*args, **kwargs | {"reduction": "none"}).sum()
    if kwargs["reduction"] == "sum":
        return total
    count: Tensor = (targets != kwargs["ignore_index"]).sum()
    return total / count


def _pointwise(
    call: RowWise, x: Tensor, operands: list[Tensor], deferred: list[Tensor]
) -> RowWise | None:
    """Broadcasting must leave the rows in the first dimension."""
    is_aligned = all(each.dim() == x.dim() and len(each) == len(x) for each in deferred)
    if not is_aligned or any(each.dim() > x.dim() for each in operands):
        return None
    with_rows = {id(each) for each in operands if each.dim() == x.dim() and len(each) == len(x)}
    return call._replace(with_rows=with_rows)


def _reshape(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], rows: int) -> RowWise | None:
    """The sizes that the caller gave are the whole batch's, so the first is left open."""
    x = args[0]
    result = func(x.detach(), *args[1:], **kwargs)
    keeps_rows = result.dim() > 0 and len(result) % rows == 0
    if not keeps_rows or result.dtype != x.dtype or not x.numel():
        return None
    return RowWise(torch.reshape, (x, (-1, *result.shape[1:])), {}, {id(x)})


def _works_inside_rows(func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    x = args[0]
    if func is F.linear:
        return bool(x.dim() > 1)
    if func is F.layer_norm:
        return bool(x.dim() > len(args[1]))
    if name == "transpose":
        return not kwargs and _spares_rows(x, args[1:])
    return name == "__getitem__" and _takes_all_rows(x, args[1])


def _takes_all_rows(x: Tensor, index: Any) -> bool:
    first, *rest = index if isinstance(index, tuple) and index else (index,)
    if not all(item is None or item is ... or type(item) in (int, slice) for item in rest):
        return False
    if first is ...:
        return sum(item is not None for item in rest) < x.dim()
    return isinstance(first, slice) and first == slice(None)


def _dims(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sequence[Any]:
    position = _DIM_POSITIONS[name]
    dims = args[position] if position < len(args) else kwargs.get("dim", kwargs.get("axis"))
    return dims if isinstance(dims, tuple | list) else [dims]


def _spares_rows(x: Tensor, dims: Sequence[Any]) -> bool:
    return bool(dims) and all(type(dim) is int and dim % x.dim() for dim in dims)
