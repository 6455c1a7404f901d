"""A cache of the measured costs of passes, by the shape of their rows."""

from collections.abc import Callable
from typing import NamedTuple

from scrimp.train_step._choosing import Cost
from scrimp.train_step._pieces import WHOLE, Pieces
from scrimp.train_step._rows import RowBatch, RowShape

_CLOSE_ENOUGH = 0.75  # a shape at least this share of a measured shape's size reuses its costs
_MOST_SHAPES = 256  # so that batches of ever new shapes do not make the process creep


class _Kind(NamedTuple):
    """All but the shape that decides the cost of a pass."""

    rows: int
    level: int
    is_whole: bool
    chunks: int
    pieces: Pieces


class Costs:
    def __init__(self) -> None:
        self._known: dict[RowShape, dict[_Kind, Cost]] = {}

    def of(
        self,
        batch: RowBatch,
        rows: int,
        level: int,
        chunks: int,
        measure: Callable[[], Cost],
        pieces: Pieces = WHOLE,
    ) -> Cost:
        """Return the cost of a pass over `rows` rows, and `measure` it only if it is not known."""
        kind = _Kind(rows, level, rows == batch.count, chunks, pieces)
        known = self._costs_like(batch.row_shape, kind)
        if kind not in known:
            known[kind] = measure()
        return known[kind]

    def clear(self) -> None:
        self._known.clear()

    def _costs_like(self, shape: RowShape, kind: _Kind) -> dict[_Kind, Cost]:
        """Return a slightly larger shape's costs if only they include `kind`, else `shape`'s."""
        if kind not in self._known.get(shape, ()):
            for other, costs in self._known.items():
                if kind in costs and _barely_covers(other, shape):
                    return costs
        if len(self._known) >= _MOST_SHAPES and shape not in self._known:
            oldest = next(iter(self._known))
            del self._known[oldest]
        return self._known.setdefault(shape, {})


def _barely_covers(larger: RowShape, shape: RowShape) -> bool:
    """Return whether each dimension of `larger` equals or slightly exceeds that of `shape`."""
    if list(map(len, larger)) != list(map(len, shape)):
        return False
    sizes = zip(sum(larger, ()), sum(shape, ()), strict=True)
    return all(_CLOSE_ENOUGH * large <= size <= large for large, size in sizes)
