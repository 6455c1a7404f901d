"""The rules for operators that read or write at indices."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from scrimp.train_step.tracing._dependence import (
    NO_ROW,
    Along,
    Crossed,
    Dependence,
    Labels,
    from_grid,
    joined,
    to_grid,
)
from scrimp.train_step.tracing._operation import Operation
from scrimp.train_step.tracing._pointwise import aligned

_BY_CHANCE = 4  # a random order of fewer rows than this is too often the one that they had


class _Indexed(NamedTuple):
    """The shape of `source[indices]`: the indices' dimensions replace those that they select."""

    indices: dict[int, Tensor]  # by the dimension of the source
    source_ndim: int

    @staticmethod
    def of(source: Tensor, indices: Sequence[Tensor | None]) -> "_Indexed":
        found = {dim: index for dim, index in enumerate(indices) if index is not None}
        return _Indexed(found, source.dim())

    @property
    def span(self) -> range:
        """The result's dimensions that come from the indices."""
        are_adjacent = max(self.indices) - min(self.indices) < len(self.indices)
        start = min(self.indices) if are_adjacent else 0
        count = max(index.dim() for index in self.indices.values())
        return range(start, start + count)

    @property
    def ndim(self) -> int:
        return self.source_ndim - len(self.indices) + len(self.span)

    @property
    def kept(self) -> dict[int, int]:
        """The result's dimension for each of the source's that is not indexed."""
        sources = (dim for dim in range(self.source_ndim) if dim not in self.indices)
        results = (dim for dim in range(self.ndim) if dim not in self.span)
        return dict(zip(sources, results, strict=True))

    def grid(self, op: Operation, dim: int) -> Labels:
        """Return the values of one index, shaped to broadcast to the result."""
        values = op.values(self.indices[dim])
        before = [1] * (self.span.stop - values.ndim)
        after = [1] * (self.ndim - self.span.stop)
        return values.reshape(*before, *values.shape, *after)


def selected(op: Operation) -> Dependence:
    """The rule for `index`, `index_select` and `embedding`."""
    if op.name == "index_select" and not op["index"].dim():
        return Crossed()  # unlike in `index`, its dimension stays
    source = op["weight"] if op.name == "embedding" else op["self"]
    indexed = _Indexed.of(source, _indices_of(op, source))
    found = op.dependence(source)
    if isinstance(found, Along) and found.dim in indexed.indices:
        index = indexed.indices[found.dim]
        if not op.has_values(index):
            return Crossed()
        _note_moving_rows(op, index)
        found = from_grid(found.at(indexed.grid(op, found.dim)))
    elif isinstance(found, Along) and found.dim is not None:
        found = found.moved(indexed.kept[found.dim])
    of_indices = _of_indices(op, source, indexed)
    if of_indices is None:
        return found
    return joined([found, of_indices])


def gathered(op: Operation) -> Dependence:
    """The rule for `gather`."""
    source = op["self"]
    index = op["index"]
    dim = _dim_of(op, source)
    found = op.dependence(source)
    if isinstance(found, Along) and found.dim == dim:
        if not op.has_values(index):
            return Crossed()
        _note_moving_rows(op, index)
        found = from_grid(found.at(op.values(index)))
    return joined([found, _of_index(op, index, _size_along(source, dim))])


def put(op: Operation) -> Dependence:
    """The rule for `index_put`, `index_add`, `index_copy` and `index_fill`."""
    target = op["self"]
    indexed = _Indexed.of(target, _indices_of(op, target))
    values = next(op[name] for name in ("values", "source", "value") if name in op.given)
    incoming = joined([aligned(op, values, indexed.ndim), _of_indices(op, target, indexed)])
    old = op.dependence(target)
    if not isinstance(incoming, Along):
        return joined([old, incoming])
    for dim, result_dim in indexed.kept.items():
        if incoming.dim == result_dim:
            return joined([old, incoming.moved(dim)])
    # The indices place the rows. One index that keeps them apart is enough.
    labels = to_grid(incoming, indexed.ndim)
    for dim, index in indexed.indices.items():
        if not op.has_values(index):
            continue
        placed = _placed(labels, indexed.grid(op, dim), dim, target.shape[dim])
        found = joined([old, placed])
        if not isinstance(found, Crossed):
            _note_moving_rows(op, index)
            return found
    if incoming.dim is None:
        return joined([old, incoming])
    return Crossed()


def scattered(op: Operation) -> Dependence:
    """The rule for `scatter` and its forms that add or reduce."""
    target = op["self"]
    index = op["index"]
    dim = _dim_of(op, target)
    size = _size_along(target, dim)
    incoming = joined([op.dependence(op.given.get("src")), _of_index(op, index, size)])
    if isinstance(incoming, Along) and incoming.dim == dim:
        if not op.has_values(index) or incoming.size != index.shape[dim]:
            return Crossed()
        _note_moving_rows(op, index)
        incoming = _placed(to_grid(incoming, index.dim()), op.values(index), dim, size)
    return joined([op.dependence(target), incoming])


def masked_scattered(op: Operation) -> Dependence:
    """Each row must take exactly its own elements of the source, as it does its images' tokens."""
    ndim = op.result.dim()
    found = joined(aligned(op, op[name], ndim) for name in ("self", "mask"))
    source = op.dependence(op["source"])
    mask = op["mask"].expand(op.result.shape)
    if not (isinstance(source, Along) and isinstance(found, Along)) or found.dim is None:
        return joined([found, source])
    has_rows_first = source.dim == 0 and found.dim == 0
    if not has_rows_first or not op.has_values(mask):
        return Crossed()
    op.findings.note_use_of_values()
    distinct = _unexpanded(mask)
    each = op.values(distinct.reshape(len(distinct), -1).sum(1))
    copies = mask[0].numel() // distinct[0].numel()
    taken = np.broadcast_to(each, len(mask)) * copies
    given = np.full(source.size, op["source"][0].numel())
    if _totals(found, taken) != _totals(source, given):
        return Crossed()
    return found


def found_at(op: Operation) -> Dependence:
    """The rule for `nonzero`: each index belongs to the row in which it was found."""
    found = op.dependence(op["self"])
    op.note_use_of_values()
    if isinstance(found, Along) and found.dim is not None:
        return from_grid(found.at(op.values(op.result)[:, found.dim, None]))
    return joined([found])


def repeated(op: Operation) -> Dependence:
    """The rule for `repeat_interleave`, which turns counts into indices."""
    found = op.dependence(op["repeats"])
    op.note_use_of_values()
    if isinstance(found, Along) and found.dim is not None:
        return from_grid(found.at(op.values(op.result)))
    return joined([found])


def _indices_of(op: Operation, source: Tensor) -> Sequence[Tensor | None]:
    """Return an operator's indices as `index` takes them: one for each leading dimension."""
    if op.name == "embedding":
        return [op["indices"]]
    if "indices" in op.given:
        return list(op["indices"])
    untouched = [None] * _dim_of(op, source)
    return [*untouched, op["index"]]


def _dim_of(op: Operation, source: Tensor) -> int:
    """Return the operator's `dim`, counted from the start. A scalar may be indexed along 0."""
    dim: int = op["dim"]
    return dim % max(1, source.dim())


def _size_along(tensor: Tensor, dim: int) -> int:
    """Return the size of a dimension, which is 1 for a scalar."""
    return tensor.shape[dim : dim + 1].numel()


def _unexpanded(tensor: Tensor) -> Tensor:
    """Return the tensor with one element of each dimension that `expand` has made."""
    spans = (slice(None) if stride else slice(1) for stride in tensor.stride())
    return tensor[tuple(spans)]


def _of_indices(op: Operation, source: Tensor, indexed: _Indexed) -> Dependence:
    """Return what the indices bring into the result."""
    found: list[Dependence] = []
    for dim, index in indexed.indices.items():
        own = _of_index(op, index, _size_along(source, dim))
        if isinstance(own, Along) and own.dim is not None:
            own = own.moved(own.dim + indexed.span.stop - index.dim())
        found.append(own)
    return joined(found)


def _of_index(op: Operation, index: Tensor, size: int) -> Dependence:
    """An order that comes from sorting the batch's data loses no row, so it only moves them."""
    found = op.dependence(index)
    is_of_data = op.has_values(index) and not op.is_from_weights(index)
    if not (isinstance(found, Crossed) and is_of_data):
        return found
    distinct = _unexpanded(index)
    count = len(np.unique(op.values(distinct)))
    has_no_repeats = count == distinct.numel()
    # A library takes the first few of that order, such as the rows that are still running.
    if has_no_repeats and (count == size or not op.is_the_users):
        return None
    return found


def _placed(labels: Labels, places: Labels, dim: int, size: int) -> Dependence:
    """Return the dependence along `dim` of a tensor that gets `labels` at `places`."""
    labels, places = np.broadcast_arrays(labels, places % size)
    found = np.full(size, NO_ROW)
    np.maximum.at(found, places, labels)
    is_exclusive = ((found[places] == labels) | (labels == NO_ROW)).all()
    return Along(dim, found) if is_exclusive else Crossed()


def _note_moving_rows(op: Operation, index: Tensor) -> None:
    """Other indices could pair the rows. `torch.arange` will always give the same."""
    may_be_a_range = op.dependence(index) is None and index.numel() >= _BY_CHANCE
    is_a_range = may_be_a_range and torch.equal(index.flatten().cpu(), torch.arange(index.numel()))
    if not is_a_range:
        op.note_use_of_values()


def _totals(along: Along, counts: Labels) -> list[tuple[int, int]]:
    """Return each run of one row, in order, with the sum of its counts."""
    runs: list[tuple[int, int]] = []
    rows = along.at(np.arange(along.size))
    for row, count in zip(rows.tolist(), counts.tolist(), strict=True):
        if not count:
            continue
        continues_a_run = bool(runs) and runs[-1][0] == row
        if continues_a_run:
            _, earlier = runs.pop()
            count += earlier
        runs.append((row, count))
    return runs
