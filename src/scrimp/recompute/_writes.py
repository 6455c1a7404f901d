"""Telling from a torch call which tensors it changes in place, before it runs."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_DATA = Tensor.data
_OPERATORS = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"
_ASSIGNMENTS = {"__setitem__", *(f"__i{operator}__" for operator in _OPERATORS)}
# These move their running statistics, and their names do not say so.
_NORMS = F.batch_norm, F.instance_norm, torch.batch_norm, torch.instance_norm


def written_by(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """Return the tensors that a call, as a torch function mode sees it, may write to."""
    name = getattr(func, "__name__", "")
    is_named_in_place = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
    is_an_assignment = name in _ASSIGNMENTS or assigns_data(func)
    if is_named_in_place or is_an_assignment or kwargs.get("inplace"):
        targets = args[0] if args else kwargs.get("tensor")
    elif func in _NORMS:
        targets = _running_statistics(func, args, kwargs)
    else:
        targets = kwargs.get("out")
    if not isinstance(targets, tuple | list):
        targets = [targets]
    return [each for each in targets if isinstance(each, Tensor) and each.layout == torch.strided]


def assigns_data(func: Any) -> bool:
    """Return whether the call is `tensor.data = other`."""
    return getattr(func, "__name__", "") == "__set__" and func.__self__ is _DATA


def _running_statistics(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    if not kwargs.get("training", True):
        return []
    # torch's own functions take the weight and the bias before the statistics.
    first = 1 if func in (F.batch_norm, F.instance_norm) else 3
    return [*args[first : first + 2], kwargs.get("running_mean"), kwargs.get("running_var")]
