"""One file for tensors that are split between ranks, whatever their number.

Only the leader touches the file, so the machines need no common file system. No rank holds more
than one window beyond its own part.
"""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from scrimp.checkpoint._tensor_file import Layout, TensorReader, write_tensors
from scrimp.distributed._group import Ranks
from scrimp.memory._windows import WINDOW, Array, windows

_TYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.uint8: "U8",
    torch.int8: "I8",
}


@dataclass(frozen=True)
class Saved:
    """Named tensors that lie end to end."""

    shapes: Mapping[str, tuple[int, ...]]
    local: Array  # the elements that this rank holds
    shard_sizes: Sequence[int] | None = None  # how many each rank holds, unless all hold all

    def under(self, prefix: str) -> "Saved":
        return replace(self, shapes={f"{prefix}/{name}": s for name, s in self.shapes.items()})


def save(path: Path, arrays: Sequence[Saved], metadata: Mapping[str, Any], ranks: Ranks) -> None:
    data = (_bytes(window.cpu()) for array in arrays for window in _collected(array, ranks))
    with ranks.together():
        try:
            if ranks.is_rank_zero:
                write_tensors(path, _layout(arrays), data, metadata)
        finally:
            deque(data, maxlen=0)  # the others send even if the disk is full


def load(
    path: Path, arrays: Sequence[Saved], ranks: Ranks, way_out: str, *, whole: bool = True
) -> None:
    """Fill the arrays from a checked file. With `whole`, it must hold nothing else."""
    with ranks.together():
        reader = (
            TensorReader(path, _layout(arrays), way_out, whole=whole)
            if ranks.is_rank_zero
            else None
        )
    for array in arrays:
        for owner, window in _visit(array, ranks, changing=True):
            host = window.cpu()
            if reader:
                reader.fill(_bytes(host))
            if array.shard_sizes is None:
                ranks.broadcast_(host)
            else:
                ranks.move_(host, 0, owner)
            window.copy_(host)


def _collected(array: Saved, ranks: Ranks) -> Iterator[Tensor]:
    """All of the array on the leader. The others send their parts as they iterate."""
    if array.shard_sizes is not None or ranks.is_rank_zero:
        for owner, window in _visit(array, ranks, changing=False):
            ranks.move_(host := window.cpu(), owner, 0)
            yield host


def _visit(array: Saved, ranks: Ranks, *, changing: bool) -> Iterator[tuple[int, Tensor]]:
    """This rank's windows and then, on the leader, a buffer for each window of each other rank."""
    for window in windows(array.local, changing=changing):
        yield ranks.rank, window
    if ranks.is_rank_zero and array.shard_sizes is not None and ranks.size > 1:
        buffer = torch.empty(WINDOW, dtype=array.local.dtype, device="cpu")
        for owner, count in enumerate(array.shard_sizes[1:], start=1):
            for start in range(0, count, WINDOW):
                yield owner, buffer[: count - start]


def _layout(arrays: Sequence[Saved]) -> Layout:
    return {
        name: (_TYPE_NAMES[array.local.dtype], shape)
        for array in arrays
        for name, shape in array.shapes.items()
    }


def _bytes(host: Tensor) -> NDArray[np.uint8]:
    return host.view(torch.uint8).numpy()
