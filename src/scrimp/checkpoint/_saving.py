"""Saving and loading of sharded tensors in one file, whatever the number of ranks.

Only rank 0 opens the file, so the machines need no shared file system. No rank holds more than
one window beyond its own shard.
"""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from scrimp.checkpoint._dtypes import stored_name
from scrimp.checkpoint._tensor_file import Layout, TensorReader, write_tensors
from scrimp.distributed._group import Ranks
from scrimp.memory._windows import Array, bytes_of, window_elements, windows


@dataclass(frozen=True)
class Saved:
    """Named tensors that are concatenated in one flat array, which may be sharded over ranks."""

    shapes: Mapping[str, tuple[int, ...]]
    local: Array  # the elements that this rank holds
    shard_sizes: Sequence[int] | None = None  # elements on each rank; None if replicated

    def under(self, prefix: str) -> "Saved":
        """Return the same array with `prefix/` before each tensor's name."""
        return replace(self, shapes={f"{prefix}/{name}": s for name, s in self.shapes.items()})


def save(path: Path, arrays: Sequence[Saved], metadata: Mapping[str, Any], ranks: Ranks) -> None:
    """Write `arrays` and `metadata` to one safetensors file. Every rank must call this."""
    data = (bytes_of(window.cpu()) for array in arrays for window in _collected(array, ranks))
    with ranks.together():
        try:
            if ranks.is_rank_zero:
                write_tensors(path, _layout(arrays), data, metadata)
        finally:
            deque(data, maxlen=0)  # finish receiving: other ranks send even if the disk is full


def load(
    path: Path, arrays: Sequence[Saved], ranks: Ranks, way_out: str, *, whole: bool = True
) -> None:
    """Fill `arrays` from a file that `read_metadata` has verified. Every rank must call this.

    With `whole`, the file must hold no other tensors. `way_out` is the advice to give if the file
    does not match.
    """
    reader = None
    with ranks.together():
        if ranks.is_rank_zero:
            reader = TensorReader(path, _layout(arrays), way_out, whole=whole)
    for array in arrays:
        for owner, window in _visit(array, ranks, changing=True):
            host = window.cpu()
            if reader:
                reader.fill(bytes_of(host))
            if array.shard_sizes is None:
                ranks.broadcast_(host)
            else:
                ranks.move_(host, 0, owner)
            window.copy_(host)


def _collected(array: Saved, ranks: Ranks) -> Iterator[Tensor]:
    """Yield every window of `array` on rank 0. The other ranks send theirs as they iterate."""
    if array.shard_sizes is not None or ranks.is_rank_zero:
        for owner, window in _visit(array, ranks, changing=False):
            host = window.cpu()
            ranks.move_(host, owner, 0)
            yield host


def _visit(array: Saved, ranks: Ranks, *, changing: bool) -> Iterator[tuple[int, Tensor]]:
    """Yield (owner, window) for this rank's windows.

    Rank 0 then also yields a reused buffer for each window of every other rank's shard.
    """
    for window in windows(array.local, changing=changing):
        yield ranks.rank, window
    if ranks.is_rank_zero and array.shard_sizes is not None and ranks.size > 1:
        size = window_elements(array.local)
        buffer = torch.empty(size, dtype=array.local.dtype, device="cpu")
        for owner, count in enumerate(array.shard_sizes[1:], start=1):
            for start in range(0, count, size):
                yield owner, buffer[: count - start]


def _layout(arrays: Sequence[Saved]) -> Layout:
    return {
        name: (stored_name(array.local.dtype), shape)
        for array in arrays
        for name, shape in array.shapes.items()
    }
