"""Tensors whose bytes are in a scratch file.

Each is an ordinary tensor over a shared mapping of the file, so any code can use it. But a mapped
page counts as resident once it is touched, so scrimp itself only reads and writes the file.
"""

import ctypes
import math
import mmap
import os
import shutil
import sys
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from scrimp.errors import InputError, ScrimpError
from scrimp.memory._offload import is_in_ram
from scrimp.memory._sizes import format_size, round_up
from scrimp.utils._files import writing_to

_PUNCH_HOLE = 3  # FALLOC_FL_KEEP_SIZE | FALLOC_FL_PUNCH_HOLE
_POPULATE_WRITE = 23  # MADV_POPULATE_WRITE, which Linux before 5.14 rejects without harm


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
        if sys.platform != "linux":
            raise InputError("offload= needs Linux. Leave it out, and give a larger budget.")
        if not isinstance(folder, str | os.PathLike) or folder == "":
            raise InputError(f"offload must be the path of a folder, but got {folder!r}.")
        self.folder = Path(folder).expanduser().resolve()
        parent = self._existing_folder()
        if is_in_ram(parent):
            raise InputError(
                f"The offload folder {self.folder} is kept in RAM, so it would only hide the "
                "bytes from the budget. Give a folder on a disk."
            )
        if not parent.is_dir() or not os.access(parent, os.W_OK):
            raise InputError(
                f"{parent} is not a folder that can be written. Give another offload=."
            )
        self._end = self.read_bytes = self.written_bytes = 0
        self._unused: dict[int, list[int]] = defaultdict(list)  # offsets, by the size there
        self._reader = ThreadPoolExecutor(1, "scrimp-read-ahead")
        self._owner = os.getpid()

    def require_space(self, nbytes: int) -> None:
        """Raise `ScrimpError` unless the disk has room for `nbytes` more."""
        if nbytes > (free := shutil.disk_usage(self._existing_folder()).free):
            raise ScrimpError(
                f"Offloading needs {format_size(nbytes)} of disk space in {self.folder}, which has "
                f"{format_size(free)} free. Free some, or give another folder or a larger budget."
            )

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Return a new tensor in the file. Its disk space is reserved until it is freed."""
        nbytes = round_up(math.prod(shape) * dtype.itemsize, mmap.PAGESIZE)
        # Sizes are rounded to a sixteenth, so that a later tensor can reuse the same offset.
        slot = round_up(nbytes, max(mmap.PAGESIZE, 1 << nbytes.bit_length() >> 5))
        offset = self._unused[slot].pop() if self._unused[slot] else self._end
        self._end = max(self._end, offset + slot)
        with writing_to(self.folder):
            os.posix_fallocate(self._handle, offset, nbytes)
            access = mmap.PROT_READ | mmap.PROT_WRITE
            # Python's own mmap would hold a file descriptor for each tensor.
            address = _libc().mmap(None, nbytes, access, mmap.MAP_SHARED, self._handle, offset)
            if address == ctypes.c_void_p(-1).value:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        _extents[address] = Extent(self, offset, nbytes)
        pages = (ctypes.c_char * nbytes).from_address(address)
        weakref.finalize(pages, self._free, address, slot, os.getpid()).atexit = False
        return torch.frombuffer(pages, dtype=dtype, count=math.prod(shape)).view(tuple(shape)).data

    def read(self, offset: int, target: memoryview) -> None:
        self.read_bytes += len(target)
        while target:
            if not (count := os.preadv(self._handle, [target], offset)):
                raise ScrimpError(f"The offload file in {self.folder} was cut short while in use.")
            target, offset = target[count:], offset + count

    def write(self, offset: int, source: memoryview) -> None:
        """Write to the page cache. The system takes it to the disk while the caller computes."""
        self.written_bytes += len(source)
        with writing_to(self.folder):
            while source:
                count = os.pwrite(self._handle, source, offset)
                source, offset = source[count:], offset + count

    def read_ahead(self, offset: int, nbytes: int) -> None:
        """Have another thread bring these bytes into the page cache."""
        if os.getpid() == self._owner:  # a forked process has the queue, but not its thread
            self._reader.submit(self._skim, offset, nbytes)

    def _skim(self, offset: int, nbytes: int) -> None:
        # `posix_fadvise` would read only the start of a long range. This copies nothing either.
        with Path(os.devnull).open("wb", buffering=0) as nowhere:
            os.sendfile(nowhere.fileno(), self._handle, offset, nbytes)

    @cached_property
    def _handle(self) -> int:
        self.folder.mkdir(parents=True, exist_ok=True)
        file = tempfile.TemporaryFile(dir=self.folder, buffering=0)  # noqa: SIM115
        weakref.finalize(self, file.close).atexit = False
        return file.fileno()

    def _free(self, address: int, slot: int, owner: int) -> None:
        _, offset, nbytes = _extents.pop(address)
        _libc().munmap(address, nbytes)
        if os.getpid() == owner:  # a forked data loader shares the file
            _libc().fallocate(self._handle, _PUNCH_HOLE, offset, nbytes)
            self._unused[slot].append(offset)

    def _existing_folder(self) -> Path:
        return next(path for path in (self.folder, *self.folder.parents) if path.exists())


def extent_of(tensor: Tensor) -> Extent | None:
    """Return where a contiguous tensor's bytes are, if they are in a scratch file."""
    if not tensor.is_cpu or not (whole := _extents.get(tensor.untyped_storage().data_ptr())):
        return None
    start = int(tensor.storage_offset()) * tensor.element_size()
    return Extent(whole.file, whole.offset + start, tensor.nbytes)


def release_pages(address: int, nbytes: int) -> None:
    """Make mapped pages of a file not resident. Any other memory would lose its contents."""
    start = address - address % mmap.PAGESIZE
    _libc().madvise(start, address + nbytes - start, mmap.MADV_DONTNEED)


def take_pages(address: int, nbytes: int) -> None:
    """Make new memory resident in one call, which is faster than a fault for each page."""
    start = address - address % mmap.PAGESIZE
    _libc().madvise(start, address + nbytes - start, _POPULATE_WRITE)


def release_scratch_pages() -> None:
    """Release the pages that other code has touched through the tensors of any scratch file."""
    for address, extent in list(_extents.items()):
        release_pages(address, extent.nbytes)


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    address, size, number, offset = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_long
    libc.mmap.argtypes, libc.mmap.restype = (address, size, number, number, number, offset), address
    libc.munmap.argtypes, libc.madvise.argtypes = (address, size), (address, size, number)
    libc.fallocate.argtypes = number, number, offset, offset
    return libc
