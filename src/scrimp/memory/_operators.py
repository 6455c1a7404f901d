"""What torch knows about an ATen operator. No other module reads a schema or a dispatch key."""

from functools import cache
from typing import Any

import torch


def name_of(func: Any) -> str:
    """Return an operator's name, without its overload or the mark of its in-place form."""
    name: str = func.overloadpacket.__name__
    if name.startswith("__i") and name.endswith("__"):
        return f"__{name[3:]}"
    return name if name.endswith("__") else name.removesuffix("_")


def arguments_of(func: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return all the arguments of a call by name, with their defaults."""
    defaults = _defaults(func)
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


def written_in(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """Return the arguments that a call writes to."""
    if not is_mutable(func):
        return []
    given = arguments_of(func, args, kwargs)
    arguments = func._schema.arguments
    return [given[each.name] for each in arguments if each.alias_info and each.alias_info.is_write]


def in_place_result(func: Any, written: list[Any]) -> Any:
    """Return what an in-place operator would, given the arguments that it writes to."""
    results = written[: len(func._schema.returns)]
    if len(results) > 1:
        return tuple(results)
    return next(iter(results), None)


def is_in_a_transform() -> bool:
    """Return whether `torch.vmap` or its like is running, which a plain autograd Function fails."""
    return bool(getattr(torch._C, "_are_functorch_transforms_active", bool)())


def is_mutable(func: Any) -> bool:
    return bool(func._schema.is_mutable)


def takes(func: Any, name: str) -> bool:
    return name in _defaults(func)


@cache
def is_composite(func: Any) -> bool:
    """Return whether the operator is made of others, which is all that autograd would see."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), key)


@cache
def is_pointwise(func: Any) -> bool:
    """Return whether torch tags the operator so. It leaves out many in-place forms."""
    plain = getattr(torch.ops.aten, name_of(func), None)
    overloads = [getattr(plain, name) for name in plain.overloads()] if plain else []
    is_extreme_of_all = name_of(func) in ("max", "min") and not takes(func, "other")
    if takes(func, "dim") or is_extreme_of_all:
        return False
    return any(torch.Tag.pointwise in each.tags for each in (func, *overloads))


@cache
def _defaults(func: Any) -> dict[str, Any]:
    return {each.name: each.default_value for each in func._schema.arguments}
