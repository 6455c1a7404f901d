"""Tensors carved from one block of scratch, last in and first out."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from scrimp.memory._sizes import ALIGNMENT, round_up


class Stack:
    """A bump allocator. It cannot fragment, so arithmetic predicts its peak exactly."""

    def __init__(self, scratch: Tensor) -> None:
        self._scratch = scratch
        self._top = 0
        self.device = scratch.device
        self.peak_bytes = 0

    def take(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """An uninitialised tensor that is valid until the enclosing frame ends."""
        start = round_up(self._top, ALIGNMENT)
        end = start + math.prod(shape) * dtype.itemsize
        if end > self._scratch.numel():
            raise RuntimeError(
                f"{end} bytes of scratch are needed but {self._scratch.numel()} were planned. "
                "This is a bug in scrimp's planner; please report it."
            )
        self._top = end
        self.peak_bytes = max(self.peak_bytes, end)
        return self._scratch[start:end].view(dtype).view(shape)

    def cast(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """`tensor` itself if it has this type, or else a converted copy on the stack."""
        if tensor.dtype == dtype:
            return tensor
        return self.take(*tensor.shape, dtype=dtype).copy_(tensor)

    @contextmanager
    def frame(self, keep: bool = False) -> Iterator[None]:
        """Free what the block takes when it ends; with `keep`, leave it to the outer frame."""
        top = self._top
        try:
            yield
        finally:
            if not keep:
                self._top = top
