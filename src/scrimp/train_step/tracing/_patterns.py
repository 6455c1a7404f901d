"""The row that each part of a storage depends on.

Labels belong to storages and not to tensors. So views need no rules, and a write to one tensor
shows in all that share its memory.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from scrimp.train_step.tracing._dependence import (
    MOST_LABELS,
    NO_ROW,
    Along,
    Crossed,
    Labels,
    from_grid,
    merged,
)

_TANGLED = Crossed("in one tensor, in an order that scrimp cannot follow")


@dataclass(frozen=True, eq=False)
class Pattern:
    """Each label covers `block` bytes, and they start again until the storage ends."""

    block: int
    labels: Labels

    @property
    def period(self) -> int:
        return self.block * len(self.labels)


class _Axis(NamedTuple):
    stride: int  # in bytes
    size: int
    dim: int

    @property
    def reach(self) -> int:
        """The bytes from its first index to its last."""
        return (self.size - 1) * self.stride


def covers_its_storage(tensor: Tensor) -> bool:
    """Return whether every byte of the storage is in the tensor, in any order of dimensions."""
    extent = tensor.element_size()
    for axis in _axes(tensor):
        if axis.stride != extent:
            return False
        extent *= axis.size
    return extent == tensor.untyped_storage().nbytes()


def pattern_of(tensor: Tensor, along: Along) -> Pattern:
    """Return the pattern of a storage that `tensor` covers."""
    if along.dim is None or tensor.shape[along.dim] == 1:
        return Pattern(tensor.untyped_storage().nbytes(), along.labels)
    run = along.repeat * tensor.stride(along.dim) * tensor.element_size()
    # Equal neighbours are merged, so that a view may cut the dimension wherever the rows allow.
    changes = np.flatnonzero(np.diff(along.labels)) + 1
    width = int(np.gcd.reduce(changes, initial=len(along.labels)))
    return Pattern(run * width, along.labels[::width])


def read(pattern: Pattern, tensor: Tensor) -> Along | Crossed | None:
    """Return the dependence of a tensor whose storage has this pattern."""
    if len(pattern.labels) == 1:
        return from_grid(pattern.labels)
    start = _start(tensor) % pattern.period
    # A step of whole periods leads to the same label again.
    axes = [axis for axis in _axes(tensor) if axis.stride % pattern.period]
    # The finest axes usually stay inside one block, and then need no labels of their own.
    for fine in reversed(range(len(axes) + 1)):
        reach = sum(axis.reach for axis in axes[:fine])
        if reach < pattern.block:
            found = _read_along(pattern, start, reach, axes[fine:])
            if found is not _TANGLED:
                return found
    return _TANGLED


def written(old: Pattern | None, tensor: Tensor, along: Along) -> Pattern | Crossed:
    """Return a storage's pattern after a write to `tensor`, which is only a part of it."""
    axes = _axes(tensor)
    run = _run_of(axes, along, tensor.element_size())
    outer = [axis for axis in axes if axis.stride > run.stride]
    inner_reach = sum(axis.reach for axis in axes if axis.stride < run.stride)
    offset = _start(tensor) % run.stride
    spills_into_the_next_index = offset + inner_reach >= run.stride
    if spills_into_the_next_index:
        return _TANGLED

    # The new blocks are the largest that have an edge wherever a label may change.
    start = _start(tensor) - offset
    total = tensor.untyped_storage().nbytes()
    label_bytes = run.stride * run.size // len(along.labels)
    block = math.gcd(total, start, label_bytes, *(axis.stride for axis in outer))
    if old:
        block = math.gcd(block, old.block)
    if total // block > MOST_LABELS:
        return _TANGLED

    labels = _spelled_out(old, block, total // block)
    new = along.labels.repeat(label_bytes // block)
    places = start // block + np.arange(len(new))
    for axis in outer:
        places = np.add.outer(np.arange(axis.size) * (axis.stride // block), places)
    both = merged(labels[places], new)
    if both is None:
        return Crossed()
    labels[places] = both
    return Pattern(block, labels)


def _spelled_out(pattern: Pattern | None, block: int, count: int) -> Labels:
    """Return the labels of a storage's first `count` blocks of this size."""
    if pattern is None:
        return np.full(count, NO_ROW)
    return np.resize(pattern.labels.repeat(pattern.block // block), count)


def _read_along(
    pattern: Pattern, start: int, reach: int, axes: list[_Axis]
) -> Along | Crossed | None:
    """Label the indices of `axes`. Each stands for `reach` more bytes, which must be one row's."""
    repeats = [1] * len(axes)
    if axes and pattern.block % axes[0].stride == 0:  # a flattened tensor has long runs
        finest = axes[0]
        repeats[0] = math.gcd(pattern.block // finest.stride, start // finest.stride, finest.size)
        reach += (repeats[0] - 1) * finest.stride
    label_counts = (axis.size // repeat for axis, repeat in zip(axes, repeats, strict=True))
    if math.prod(label_counts) > MOST_LABELS:
        return _TANGLED
    places = np.array(start)
    for axis, repeat in zip(axes, repeats, strict=True):
        places = np.add.outer(places, np.arange(0, axis.size, repeat) * axis.stride)
    leaves_its_block = places % pattern.block + reach >= pattern.block
    if leaves_its_block.any():
        return _TANGLED
    blocks = places // pattern.block % len(pattern.labels)
    found = from_grid(np.asarray(pattern.labels[blocks]))
    if isinstance(found, Along) and found.dim is not None:
        return Along(axes[found.dim].dim, found.labels, repeats[found.dim])
    if isinstance(found, Crossed):
        return _TANGLED
    return found


def _run_of(axes: list[_Axis], along: Along, itemsize: int) -> _Axis:
    """Return the axis that has the labels. For one label, that is the end of the dense axes."""
    for axis in axes:
        if axis.dim == along.dim:
            return axis
    run = _Axis(stride=itemsize, size=1, dim=-1)  # one element, along no dimension
    for axis in axes:
        if axis.stride == run.stride * run.size:
            run = axis
    return run


def _axes(tensor: Tensor) -> list[_Axis]:
    """Return the dimensions along which the tensor moves through its storage, finest first."""
    itemsize = tensor.element_size()
    axes = []
    for dim, (stride, size) in enumerate(zip(tensor.stride(), tensor.shape, strict=True)):
        if stride and size > 1:
            axes.append(_Axis(stride * itemsize, size, dim))
    return sorted(axes)


def _start(tensor: Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.element_size()
