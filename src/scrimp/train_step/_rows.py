"""Splitting a user's batch by rows."""

from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from scrimp.errors import InputError
from scrimp.utils._pytree import map_leaves

RowShape = tuple[tuple[int, ...], ...]  # each tensor's shape, without the batch dimension


class RowBatch:
    """A batch of any nested structure that can be sliced by rows.

    Rows are the first dimension of tensors and arrays, and the items of lists of plain values. A
    value with no dimensions, or a first dimension of 1, is passed whole to every micro-batch.
    """

    def __init__(self, batch: Any) -> None:
        self._batch = batch
        leaves: list[Any] = []
        map_leaves(batch, leaves.append, _is_leaf)
        arrays = [leaf.data if isinstance(leaf, PackedSequence) else leaf for leaf in leaves]
        shapes = [tuple(a.shape) for a in arrays if isinstance(a, Tensor | np.ndarray) and a.ndim]
        if not shapes:
            raise InputError(
                f"This batch, a {type(batch).__name__}, holds no tensor with rows. Give a tensor, "
                "or a tuple or dict of tensors, with the batch dimension first."
            )
        heights = sorted({shape[0] for shape in shapes} - {1}) or [1]
        self.count = heights[-1]
        self.unsplittable: str | None = None  # why the batch cannot be split, if it cannot
        if any(isinstance(x, PackedSequence) or getattr(x, "is_sparse", 0) for x in leaves):
            self.unsplittable = "it holds a packed sequence or a sparse tensor"
        elif len(heights) > 1:
            self.unsplittable = f"its tensors differ in their first dimension: {heights}"
        self.row_shape: RowShape = tuple(s if self.unsplittable else s[1:] for s in shapes)

    def rows(self, span: slice) -> Any:
        """Return the micro-batch of the rows in `span`, with the same structure as the batch."""
        if span.stop - span.start == self.count:
            return self._batch

        def split(leaf: Any) -> Any:
            return leaf[span] if getattr(leaf, "ndim", 1) and len(leaf) == self.count else leaf

        return map_leaves(self._batch, split, _is_leaf)


def _is_leaf(node: Any) -> bool:
    if type(node) in (list, tuple) and node:
        return all(isinstance(item, str | bytes | int | float | np.generic) for item in node)
    return isinstance(node, Tensor | np.ndarray | PackedSequence)
