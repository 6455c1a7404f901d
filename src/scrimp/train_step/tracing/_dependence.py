"""The ways in which a tensor can depend on a batch's rows. No tensors are involved."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Labels = NDArray[np.int64]  # numbers of rows
NO_ROW = -1  # the label of an element that depends on none
PENALTY = -2  # in a sum, the place of the terms that depend on the weights alone
MOST_LABELS = 2**22  # in one array, so that a trace stays small


@dataclass(frozen=True, eq=False)
class Along:
    """Each element depends on one row at most, which its index along `dim` tells.

    Each label covers `repeat` indices. With no `dim`, the one label covers the whole tensor.
    """

    dim: int | None
    labels: Labels
    repeat: int = 1

    @property
    def size(self) -> int:
        return len(self.labels) * self.repeat

    @property
    def rows(self) -> frozenset[int]:
        return frozenset(np.unique(self.labels).tolist()) - {NO_ROW}

    def at(self, indices: Labels) -> Labels:
        """Return the labels of some indices along `dim`, which may count from its end."""
        return self.labels[indices % self.size // self.repeat]

    def labels_for_each(self, indices: int) -> Labels:
        """Return labels that each cover so many indices, which must divide `repeat`."""
        return self.labels.repeat(self.repeat // indices)

    def moved(self, dim: int) -> "Along":
        """Return the same labels along another dimension."""
        if self.dim is None:
            return self
        return Along(dim, self.labels, self.repeat)


@dataclass(frozen=True)
class Summed:
    """A sum of terms that each depend on one row.

    `gains` has each factor, with the number of terms of each row that it multiplies.
    """

    gains: Mapping[float, Counter[int]]

    @property
    def rows(self) -> frozenset[int]:
        return frozenset().union(*self.gains.values()) - {PENALTY}

    def plus(self, other: "Summed | None") -> "Summed":
        if other is None:
            return self
        return added([self, other])

    def times(self, factor: float) -> "Summed":
        return added(Summed({gain * factor: rows}) for gain, rows in self.gains.items())


@dataclass(frozen=True)
class Crossed:
    """An element may depend on several rows in some other way. `where` completes "rows meet"."""

    where: str = ""


Dependence = Along | Summed | Crossed | None


def of_row(row: int) -> Along:
    return Along(None, np.array([row]))


def as_sum(dependence: Along | Summed, elements: int) -> Summed:
    """Return the dependence of the sum of a tensor that has so many elements."""
    if isinstance(dependence, Summed):
        return dependence
    labels = dependence.labels
    rows, counts = np.unique(labels[labels != NO_ROW], return_counts=True)
    counts *= elements // len(labels)
    terms_of_row = dict(zip(rows.tolist(), counts.tolist(), strict=True))
    return Summed({1.0: Counter(terms_of_row)})


def added(sums: Iterable[Summed]) -> Summed:
    gains: dict[float, Counter[int]] = {}
    for each in sums:
        for gain, terms in each.gains.items():
            gains.setdefault(gain, Counter()).update(terms)
    return Summed(gains)


def joined(dependences: Iterable[Dependence]) -> Dependence:
    """Return the dependence of any function that takes one element from each of some tensors."""
    found = [each for each in dependences if each is not None]
    for each in found:
        if isinstance(each, Crossed):
            return each
    result: Along | None = None
    for each in found:
        if not isinstance(each, Along):
            return Crossed()
        result = each if result is None else _both(result, each)
        if result is None:
            return Crossed()
    return result


def merged(first: Labels, second: Labels) -> Labels | None:
    """Return the row that either has in each place, or None if they disagree anywhere."""
    both = np.maximum(first, second)
    least = np.minimum(first, second)
    agrees = (least == both) | (least == NO_ROW)
    return both if agrees.all() else None


def from_grid(grid: Labels) -> Along | Crossed | None:
    """Return the dependence of a tensor with these labels, which broadcast to its shape."""
    if not grid.size or grid.max() == NO_ROW:
        return None
    if grid.min() == grid.max():
        return of_row(int(grid.max()))
    candidates = []
    for dim, size in enumerate(grid.shape):
        if size == 1:
            continue
        others = tuple(other for other in range(grid.ndim) if other != dim)
        labels = grid.max(others, keepdims=True)
        tells_every_row = ((grid == labels) | (grid == NO_ROW)).all()
        if tells_every_row:
            candidates.append(Along(dim, labels.ravel()))
    # With gaps in the grid, several dimensions may do. The best one fills the fewest of them.
    return min(candidates, key=lambda each: (each.labels != NO_ROW).mean(), default=Crossed())


def to_grid(along: Along, ndim: int) -> Labels:
    """Return labels that broadcast to the shape of the tensor."""
    shape = [along.size if dim == along.dim else 1 for dim in range(ndim)]
    return along.labels.repeat(along.repeat).reshape(shape)


def _both(first: Along, second: Along) -> Along | None:
    """Return the dependence on both, or None if some element would then depend on two rows."""
    if first.dim is None:
        return _with_one_row(second, first)
    if second.dim is None:
        return _with_one_row(first, second)
    if first.dim != second.dim or first.size != second.size:
        return None
    repeat = math.gcd(first.repeat, second.repeat)
    labels = merged(first.labels_for_each(repeat), second.labels_for_each(repeat))
    if labels is None:
        return None
    return Along(first.dim, labels, repeat)


def _with_one_row(along: Along, one_row: Along) -> Along | None:
    return one_row if along.rows <= one_row.rows else None
