"""Nested tuples, lists and dicts of tensors, as a flat list and a description of the nesting."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from scrimp.errors import InputError

# None for None, `Tensor` for a tensor, or else a container's type, keys and children.
Nesting = Any


def flatten(tree: object, name: str) -> tuple[list[Tensor], Nesting]:
    leaves: list[Tensor] = []
    return leaves, _visit(tree, name, leaves)


def unflatten(leaves: Iterable[Tensor], nesting: Nesting) -> Any:
    return _build(iter(leaves), nesting)


def _visit(node: object, name: str, leaves: list[Tensor]) -> Nesting:
    if node is None:
        return None
    if isinstance(node, Tensor):
        leaves.append(node)
        return Tensor
    if isinstance(node, dict):
        return dict, tuple(node), [_visit(child, name, leaves) for child in node.values()]
    if isinstance(node, tuple | list):
        return type(node), None, [_visit(child, name, leaves) for child in node]
    raise InputError(
        f"{name} may hold tensors, None, and tuples, lists or dicts of them, but it holds a "
        f"{type(node).__name__}. Make that a tensor, or let the step function close over it."
    )


def _build(leaves: Iterator[Tensor], nesting: Nesting) -> Any:
    if nesting is None:
        return None
    if nesting is Tensor:
        return next(leaves)
    kind, keys, children = nesting
    built = [_build(leaves, child) for child in children]
    if keys is not None:
        return dict(zip(keys, built, strict=True))
    return kind(*built) if hasattr(kind, "_fields") else kind(built)
