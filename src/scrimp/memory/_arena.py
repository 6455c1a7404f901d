"""A last-in, first-out allocator of tensors inside one block of scratch memory."""

import torch
from torch import Tensor

from scrimp.memory._sizes import ALIGNMENT, round_up


class Arena:
    """A bump allocator. It cannot fragment, so its peak can be computed exactly in advance.

    A micro-batch allocates and frees about a thousand times, so `take` and `frame` make as few
    calls as they can.
    """

    def __init__(self, scratch: Tensor) -> None:
        self._scratch = scratch
        self._size = scratch.numel()
        self._typed: dict[torch.dtype, tuple[Tensor, int]] = {}
        self._top = 0
        self.device = scratch.device
        self.peak_bytes = 0

    def take(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return an uninitialised tensor that is valid until the enclosing frame ends."""
        strides = []
        count = 1
        for size in reversed(shape):
            strides.append(count)
            count *= size
        start = round_up(self._top, ALIGNMENT)
        end = start + count * dtype.itemsize
        if end > self.peak_bytes:
            if end > self._size:
                raise RuntimeError(
                    f"{end} bytes of scratch are needed but {self._size} were planned. "
                    "This is a bug in scrimp's planner; please report it."
                )
            self.peak_bytes = end
        self._top = end
        typed, offset = self._typed.get(dtype) or self._view_as(dtype)
        return typed.as_strided(shape, strides[::-1], offset + start // dtype.itemsize)

    def cast(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """Return `tensor` if it has type `dtype`, or else a converted copy in the arena."""
        if tensor.dtype == dtype:
            return tensor
        return self.take(*tensor.shape, dtype=dtype).copy_(tensor)

    def frame(self, keep: bool = False) -> "_Frame":
        """Return a context manager that frees the tensors taken inside it.

        With `keep`, the tensors stay valid until the outer frame ends.
        """
        return _Frame(self, keep)

    def _view_as(self, dtype: torch.dtype) -> tuple[Tensor, int]:
        """Cache and return a `dtype` view of the scratch memory, with its storage offset."""
        typed = self._scratch[: self._size - self._size % dtype.itemsize].view(dtype)
        return self._typed.setdefault(dtype, (typed, int(typed.storage_offset())))


class _Frame:
    """A scope that restores the top of the arena on exit, unless `keep` is set."""

    __slots__ = ("_arena", "_keep", "_top")

    def __init__(self, arena: Arena, keep: bool) -> None:
        self._arena = arena
        self._keep = keep

    def __enter__(self) -> None:
        self._top = self._arena._top

    def __exit__(self, *_: object) -> None:
        if not self._keep:
            self._arena._top = self._top
