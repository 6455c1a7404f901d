"""The file that holds what is offloaded to a disk.

A tensor in it is an ordinary tensor over a shared mapping, so any code can use it. But a mapped
page counts as resident once it is touched, so scrimp itself only reads and writes the file.
"""

import ctypes
import math
import mmap
import os
import shutil
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from io import FileIO
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from scrimp.errors import InputError, ScrimpError
from scrimp.memory import _linux
from scrimp.memory._sizes import format_size, round_up
from scrimp.memory.storage import _places
from scrimp.memory.storage._file_access import Unmap, map_shared, read_some, write_some
from scrimp.utils._files import writing_to

_PAGE = mmap.ALLOCATIONGRANULARITY  # a mapping starts at a multiple of this
_SLOT_SIZES = 16  # between one power of two and the next


class Extent(NamedTuple):
    """The part of a scratch file that holds one tensor."""

    file: "ScratchFile"
    offset: int
    nbytes: int


_extents: dict[int, Extent] = {}  # by the address of each one's mapping


class ScratchFile:
    """A file in `folder` that has no name, so the system removes it however the process ends.

    Neither the file nor the folder is made until a tensor needs them.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        if not isinstance(folder, str | os.PathLike) or folder == "":
            raise InputError(f"offload must be the path of a folder, but got {folder!r}.")
        self.folder = Path(folder).expanduser().resolve()
        parent = self._existing_path()
        if _places.is_in_ram(parent):
            raise InputError(
                f"The offload folder {self.folder} is kept in RAM, so it would only hide the "
                "bytes from the budget. Give a folder on a disk."
            )
        if not parent.is_dir() or not os.access(parent, os.W_OK):
            raise InputError(
                f"{parent} is not a folder that can be written. Give another offload=."
            )
        self._end = 0  # of the last slot
        self._unused: dict[int, list[int]] = defaultdict(list)  # offsets, by the size of the slot
        self._reader = ThreadPoolExecutor(1, "scrimp-read-ahead")
        self._owner = os.getpid()

    def free_bytes(self) -> int:
        return shutil.disk_usage(self._existing_path()).free

    def require_space(self, nbytes: int) -> None:
        """Raise `ScrimpError` unless the disk has room for `nbytes` more."""
        free = self.free_bytes()
        if nbytes > free:
            raise ScrimpError(
                f"Offloading needs {format_size(nbytes)} of disk space in {self.folder}, which has "
                f"{format_size(free)} free. Free some, or give another folder or a larger budget."
            )

    def zeros(self, nbytes: int) -> Extent:
        """Return a new extent of zeros, which is not mapped and lasts as long as the file."""
        offset = self._new_slot(round_up(nbytes, _PAGE))
        if nbytes:
            self._reserve(offset, nbytes)
        return Extent(self, offset, nbytes)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Return a new tensor in the file. Its disk space is reserved until it is freed."""
        count = math.prod(shape)
        nbytes = round_up(count * dtype.itemsize, _PAGE)
        slot = _slot_size(nbytes)
        unused = self._unused[slot]
        offset = unused.pop() if unused else self._new_slot(slot)
        self._reserve(offset, nbytes)
        with writing_to(self.folder):
            address, unmap = map_shared(self._file, offset, nbytes)
        _extents[address] = Extent(self, offset, nbytes)
        pages = (ctypes.c_char * nbytes).from_address(address)
        weakref.finalize(pages, self._free, address, unmap, os.getpid()).atexit = False
        return torch.frombuffer(pages, dtype=dtype, count=count).view(tuple(shape)).data

    def read(self, offset: int, target: memoryview) -> None:
        while target:
            count = read_some(self._file, offset, target)
            if not count:
                raise ScrimpError(f"The offload file in {self.folder} was cut short while in use.")
            target = target[count:]
            offset += count

    def write(self, offset: int, source: memoryview) -> None:
        """Write to the page cache. The system takes it to the disk while the caller computes."""
        with writing_to(self.folder):
            while source:
                count = write_some(self._file, offset, source)
                source = source[count:]
                offset += count

    def read_ahead(self, offset: int, nbytes: int) -> None:
        """Have another thread bring these bytes into the page cache."""
        if os.getpid() == self._owner:  # a forked process has the queue, but not its thread
            self._reader.submit(self._fill_page_cache, offset, nbytes)

    def _fill_page_cache(self, offset: int, nbytes: int) -> None:
        _linux.fill_page_cache(self._file.fileno(), offset, nbytes)

    @cached_property
    def _file(self) -> FileIO:
        self.folder.mkdir(parents=True, exist_ok=True)
        file = tempfile.TemporaryFile(dir=self.folder, buffering=0)  # noqa: SIM115
        weakref.finalize(self, file.close).atexit = False
        return file

    def _new_slot(self, size: int) -> int:
        offset = self._end
        self._end += size
        return offset

    def _reserve(self, offset: int, nbytes: int) -> None:
        with writing_to(self.folder):
            handle = self._file.fileno()
            _linux.reserve_space(handle, offset, nbytes)
            if os.fstat(handle).st_size < offset + nbytes:
                self._file.truncate(offset + nbytes)

    def _free(self, address: int, unmap: Unmap, owner: int) -> None:
        _, offset, nbytes = _extents.pop(address)
        unmap()
        if os.getpid() == owner:  # a forked data loader shares the file
            _linux.free_space(self._file.fileno(), offset, nbytes)
            self._unused[_slot_size(nbytes)].append(offset)

    def _existing_path(self) -> Path:
        return next(path for path in (self.folder, *self.folder.parents) if path.exists())


def extent_of(tensor: Tensor) -> Extent | None:
    """Return where a contiguous tensor's bytes are, if they are in a scratch file."""
    if not tensor.is_cpu:
        return None
    whole = _extents.get(tensor.untyped_storage().data_ptr())
    if whole is None:
        return None
    start = int(tensor.storage_offset()) * tensor.element_size()
    return Extent(whole.file, whole.offset + start, tensor.nbytes)


def release_scratch_pages() -> None:
    """Release the pages that other code has touched through the tensors of any scratch file."""
    for address, extent in list(_extents.items()):
        _linux.release_pages(address, extent.nbytes)


def _slot_size(nbytes: int) -> int:
    """Round a size up a little, so that a later tensor of a similar size can reuse its place."""
    power_of_two_below = (1 << nbytes.bit_length()) // 2
    return round_up(nbytes, max(_PAGE, power_of_two_below // _SLOT_SIZES))
