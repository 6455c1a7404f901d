"""Traversal of nested batches: tensors inside tuples, lists, mappings and dataclasses."""

import copy
import sys
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence


def map_tensors(batch: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """Return a batch of the same structure, with `change` applied to each tensor only."""

    def changed(leaf: Tensor | PackedSequence) -> Tensor | PackedSequence:
        if isinstance(leaf, Tensor):
            return change(leaf)
        data, sizes, *orders = leaf  # the sizes must stay on the CPU
        return PackedSequence(change(data), sizes, *map_tensors(orders, change))

    return map_leaves(batch, changed, lambda node: isinstance(node, Tensor | PackedSequence))


def map_leaves(batch: Any, change: Callable[[Any], Any], is_leaf: Callable[[Any], bool]) -> Any:
    """Return a batch of the same structure, with `change` applied wherever `is_leaf` is true.

    A read-only mapping becomes a dict.
    """
    if is_leaf(batch):
        return change(batch)
    children = {key: map_leaves(child, change, is_leaf) for key, child in _children(batch)}
    if not children:
        return batch
    if isinstance(batch, tuple | list):
        if hasattr(batch, "_fields"):  # a named tuple takes its items one by one
            return type(batch)(*children.values())
        return type(batch)(children.values())
    if isinstance(batch, Mapping) and not isinstance(batch, MutableMapping):
        return children
    changed = copy.copy(batch)
    for key, child in children.items():
        if isinstance(changed, MutableMapping):
            changed[key] = child
        else:
            object.__setattr__(changed, key, child)  # the dataclass may be frozen
    return changed


def batch_bytes(batch: Any) -> int:
    """Return the total bytes of the tensors, arrays and strings in `batch`."""
    if isinstance(batch, Tensor):
        if batch.is_sparse:
            batch = batch.coalesce()
            return int(batch.indices().nbytes + batch.values().nbytes)
        return batch.numel() * batch.element_size()
    if isinstance(batch, np.ndarray):
        return batch.nbytes
    if isinstance(batch, str | bytes | bytearray):
        return sys.getsizeof(batch)
    return sum(batch_bytes(child) for _, child in _children(batch))


def _children(node: Any) -> Iterator[tuple[Any, Any]]:
    """Yield the (key, child) pairs of a container, or nothing for any other object."""
    if isinstance(node, Mapping):
        yield from node.items()
    elif isinstance(node, tuple | list):
        yield from enumerate(node)
    elif is_dataclass(node) and not isinstance(node, type):
        yield from ((field.name, getattr(node, field.name)) for field in fields(node))


def leaves_in(value: Any) -> list[Any]:
    """Return all in `value` that is not a container with something in it."""
    found: list[Any] = []
    map_leaves(value, found.append, lambda node: next(_children(node), None) is None)
    return found


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_leaves(value, found.append, lambda leaf: isinstance(leaf, Tensor))
    return found
