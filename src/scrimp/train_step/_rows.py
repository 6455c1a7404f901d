"""Splitting a user's batch by rows."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from scrimp.errors import InputError
from scrimp.utils._pytree import map_leaves, map_tensors

RowShape = tuple[tuple[int, ...], ...]  # each tensor's shape, without the batch dimension


class RowBatch:
    """A batch of any nested structure that can be sliced by rows.

    Rows are the first dimension of tensors and arrays, and the items of lists of plain values. A
    value with no dimensions, or a first dimension of 1, is passed whole to every micro-batch.
    """

    def __init__(self, batch: Any) -> None:
        self.batch = batch
        leaves: list[Any] = []
        map_leaves(batch, leaves.append, _is_leaf)
        arrays = [leaf.data if isinstance(leaf, PackedSequence) else leaf for leaf in leaves]
        shapes = [tuple(a.shape) for a in arrays if isinstance(a, Tensor | np.ndarray) and a.ndim]
        if not shapes:
            raise InputError(
                f"This batch, a {type(batch).__name__}, holds no tensor with rows. Give a tensor, "
                "or a tuple or dict of tensors, with the batch dimension first."
            )
        self.leaves = leaves
        # Python can read these without any call that a mode would see.
        self.has_python_data = not all(isinstance(x, Tensor | PackedSequence) for x in leaves)
        self.has_python_numbers = any(map(_holds_integers, leaves))
        borders = _borders_in(batch)
        heights = sorted({shape[0] for shape in shapes} - {1, *map(len, borders)}) or [1]
        self.count = heights[-1]
        self.unsplittable = _why_unsplittable(leaves, heights)
        if borders:
            self.unsplittable = "it lists the borders of the examples in all its rows"
        if not self.unsplittable:
            shapes = [shape[1:] for shape in shapes]
        self.row_shape: RowShape = tuple(shapes)

    def rows(self, which: slice | Sequence[int]) -> Any:
        """Return some rows, with the same structure as the batch."""
        if isinstance(which, slice) and which.stop - which.start == self.count:
            return self.batch

        def select(leaf: Any) -> Any:
            if not self._has_rows(leaf):
                return leaf
            if isinstance(which, slice) or hasattr(leaf, "ndim"):
                return leaf[which]
            return type(leaf)(leaf[row] for row in which)

        return map_leaves(self.batch, select, _is_leaf)

    def extreme_rows(self) -> list[int]:
        """Return the rows with the largest and the smallest lengths, ids and amounts of padding."""
        found = {0}
        for leaf in self.leaves:
            if self._has_rows(leaf):
                for sizes in _sizes_in(leaf):
                    found |= {int(sizes.argmin()), int(sizes.argmax())}
        return sorted(found)

    def map(self, change: Callable[[Any], Any]) -> "RowBatch":
        """Return the batch with each tensor, array and list of plain values changed."""
        return RowBatch(map_leaves(self.batch, change, _is_leaf))

    def _has_rows(self, leaf: Any) -> bool:
        is_scalar = getattr(leaf, "ndim", None) == 0
        return not is_scalar and len(leaf) == self.count


def copy_of(
    batch: Any,
    copy_tensor: Callable[[Tensor], Tensor],
    copy_plain: Callable[[Any], Any] = copy.copy,
) -> Any:
    """Return a copy that a model may change. A tensor that appears twice is copied once."""
    copies: dict[int, Any] = {}

    def copied(leaf: Any) -> Any:
        if id(leaf) not in copies:
            if isinstance(leaf, list | np.ndarray):
                copies[id(leaf)] = copy_plain(leaf)
            else:
                copies[id(leaf)] = map_tensors(leaf, copy_tensor)
        return copies[id(leaf)]

    return map_leaves(batch, copied, _is_leaf)


def joined(parts: list[Any]) -> Any:
    """Join the results of micro-batches: tensors by their rows, and all else from the last."""
    columns: list[list[Tensor]] = [[] for _ in parts]
    for part, column in zip(parts, columns, strict=True):
        map_leaves(part, column.append, torch.is_tensor)
    if len(parts) == 1 or len(set(map(len, columns))) > 1:
        return parts[-1]

    def join(tensors: tuple[Tensor, ...]) -> Tensor:
        has_rows = len({tensor.shape[1:] for tensor in tensors}) == 1 and tensors[0].dim() > 0
        return torch.cat(tensors) if has_rows else tensors[-1]

    results = map(join, zip(*columns, strict=True))
    return map_leaves(parts[-1], lambda _: next(results), torch.is_tensor)


def _borders_in(batch: Any) -> list[Tensor]:
    """Return the lists of borders that transformers' padding-free batches have."""
    if not isinstance(batch, Mapping):
        return []
    found = (batch.get(name) for name in ("cu_seq_lens_q", "cu_seq_lens_k"))
    return [each for each in found if isinstance(each, Tensor)]


def _why_unsplittable(leaves: list[Any], heights: list[int]) -> str | None:
    if any(isinstance(x, PackedSequence) or getattr(x, "is_sparse", False) for x in leaves):
        return "it holds a packed sequence or a sparse tensor"
    if len(heights) > 1:
        return f"its tensors differ in their first dimension: {heights}"
    return None


def _sizes_in(leaf: Any) -> Iterator[Any]:
    """Yield numbers, one for each row, from which a model might take a size."""
    if isinstance(leaf[0], str | bytes):
        yield np.array(list(map(len, leaf)))
        return
    values = leaf.detach() if isinstance(leaf, Tensor) else np.asarray(leaf)
    rows = values.reshape(len(leaf), -1)
    is_numeric = isinstance(rows, Tensor) or rows.dtype.kind in "biuf"
    if is_numeric:
        yield np.array([float(row.sum()) for row in rows])
        yield np.array([int((row != 0).sum()) for row in rows])


def _holds_integers(leaf: Any) -> bool:
    """Lengths come so, and so do texts, whose lengths are the sizes of their tokens."""
    if isinstance(leaf, np.ndarray):
        return not np.issubdtype(leaf.dtype, np.floating)
    return isinstance(leaf, list | tuple) and not isinstance(leaf[0], float | Tensor)


def _is_leaf(node: Any) -> bool:
    if type(node) in (list, tuple) and node:
        return all(isinstance(item, str | bytes | int | float | np.generic) for item in node)
    return isinstance(node, Tensor | np.ndarray | PackedSequence)
