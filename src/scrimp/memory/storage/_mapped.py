"""Tensors that another library has mapped from a checkpoint, as transformers does on loading.

scrimp reads their values from the file, and not through the mapping. If the file were overwritten,
the mapping would give the new bytes without a sign, and if it were cut short, it would kill the
process.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from scrimp.memory import _linux
from scrimp.memory._sizes import MIB
from scrimp.memory._windows import bytes_of
from scrimp.memory.storage._mappings import Mapping, mapping_of, unwritten_areas
from scrimp.memory.storage._scratch_file import extent_of

_NEW_PAGES = 2 * MIB  # a smaller tensor reuses pages of the heap, as `tune_allocator` sets it
# A file is compared with its first state for as long as any tensor lies in it, whoever reads it.
_watched: WeakKeyDictionary[UntypedStorage, Mapping] = WeakKeyDictionary()


def can_release_checkpoints() -> bool:
    """Return whether mappings can be found here. If not, a mapped tensor counts as resident."""
    return _linux.is_available()


class MappedCheckpoints:
    """The mappings whose pages can be released, because the file still has the same bytes.

    Call `clear` before any other code can write to their tensors.
    """

    def __init__(self) -> None:
        # Holding a storage keeps its mapping, so no other memory can take those addresses.
        self._mappings: dict[Mapping, UntypedStorage] = {}

    def add(self, tensors: Iterable[Tensor]) -> None:
        """Find the mappings that any of `tensors` lie in, and release their pages."""
        candidates = [tensor for tensor in tensors if tensor.is_cpu and not extent_of(tensor)]
        new = [tensor for tensor in candidates if tensor not in self]
        areas = unwritten_areas() if new else []  # listing them takes milliseconds
        for area in areas:
            inside = [tensor for tensor in new if _lies_in(tensor, area.addresses)]
            if inside:
                self._mappings[mapping_of(area)] = inside[0].untyped_storage()
        for tensor in candidates:
            self._watch(tensor)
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
        return self._mapping_of(tensor) is not None

    def copy(self, target: Tensor, tensor: Tensor) -> None:
        """Copy any tensor to a contiguous one of its type on the host, and leave no page resident.

        Raise `ScrimpError` if it lies in a file that has changed.
        """
        mapping = self._mapping_of(tensor)
        if mapping is None or mapping.file is None:
            target.copy_(tensor)
            self.release()
            return
        offset = mapping.offset + tensor.data_ptr() - mapping.addresses.start
        if target.nbytes >= _NEW_PAGES:  # whose faults would take longer than the read
            _linux.take_pages(target.data_ptr(), target.nbytes)
        if tensor.is_contiguous():
            mapping.file.read(offset, bytes_of(target).data)
            return
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        last = sum((size - 1) * stride for size, stride in steps)
        span = torch.empty(last + 1, dtype=tensor.dtype, device="cpu")
        mapping.file.read(offset, bytes_of(span).data)
        target.copy_(span.as_strided(tensor.shape, tensor.stride()))

    def release(self) -> None:
        for mapping in self._mappings:
            _linux.release_pages(mapping.addresses.start, len(mapping.addresses))

    def clear(self) -> None:
        self._mappings.clear()

    def _watch(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        mapping = self._mapping_of(tensor)
        if mapping:
            _watched[storage] = mapping
            return
        earlier = _watched.get(storage)
        if earlier and earlier.file:
            # Other code has written to this mapping, so it will be read directly.
            earlier.file.require_unchanged()

    def _mapping_of(self, tensor: Tensor) -> Mapping | None:
        return next((each for each in self._mappings if _lies_in(tensor, each.addresses)), None)


def _lies_in(tensor: Tensor, addresses: range) -> bool:
    start = tensor.data_ptr()
    return tensor.is_cpu and start in addresses and start + tensor.nbytes <= addresses.stop
