"""Tensors that another library has mapped from a checkpoint, as transformers does on loading."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import psutil
from torch import Tensor

from scrimp.memory.storage._scratch_file import extent_of, release_pages


class MappedCheckpoints:
    """The mappings whose pages can be released, because the file still has the same bytes.

    Call `clear` before any other code can write to their tensors.
    """

    def __init__(self) -> None:
        # Holding a storage keeps its mapping, so no other memory can take those addresses.
        self._mappings: dict[range, object] = {}

    def add(self, tensors: Iterable[Tensor]) -> None:
        """Find the mappings that any of `tensors` lie in, and release their pages."""
        new = [t for t in tensors if t.is_cpu and not extent_of(t) and t not in self]
        for area in psutil.Process().memory_maps(False) if new and sys.platform == "linux" else ():
            if area.path.startswith("/") and not area.anonymous and not area.swap:
                addresses = range(*(int(end, 16) for end in area.addr.split("-")))
                if inside := [tensor for tensor in new if _lies_in(tensor, addresses)]:
                    self._mappings[addresses] = inside[0].untyped_storage()
        self.release()

    @contextmanager
    def including(self, tensors: Iterable[Tensor]) -> Iterator[None]:
        """Add `tensors` for the length of the block."""
        self.add(tensors)
        try:
            yield
        finally:
            self.release()
            self.clear()

    def __contains__(self, tensor: Tensor) -> bool:
        return any(_lies_in(tensor, addresses) for addresses in self._mappings)

    def release(self) -> None:
        for addresses in self._mappings:
            release_pages(addresses.start, len(addresses))

    def clear(self) -> None:
        self._mappings.clear()


def _lies_in(tensor: Tensor, addresses: range) -> bool:
    start = tensor.data_ptr()
    return tensor.is_cpu and start in addresses and start + tensor.nbytes <= addresses.stop
