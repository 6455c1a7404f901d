"""The calls that scrimp makes only on Linux. Each is a hint, and no result depends on any of them.

Elsewhere they do nothing, or find nothing. Work is then slower, a full disk shows later, and pages
of a mapped file stay resident until the system wants them back.
"""

import ctypes
import mmap
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

_MADV_DONTNEED = 4
_MADV_HUGEPAGE = 14
_MADV_POPULATE_WRITE = 23  # which Linux before 5.14 rejects without harm
_PUNCH_HOLE = 3  # FALLOC_FL_KEEP_SIZE | FALLOC_FL_PUNCH_HOLE
_HUGE_PAGE = 2**21


def is_available() -> bool:
    """Return whether the calls in this module do anything."""
    return sys.platform == "linux"


def reserve_space(handle: int, offset: int, nbytes: int) -> None:
    """Take the disk space for a part of a file now, so that a full disk fails before any work."""
    if is_available():
        os.posix_fallocate(handle, offset, nbytes)


def free_space(handle: int, offset: int, nbytes: int) -> None:
    """Give back the disk space of a part of a file whose bytes will not be read again."""
    if is_available():
        _libc().fallocate(handle, _PUNCH_HOLE, offset, nbytes)


def fill_page_cache(handle: int, offset: int, nbytes: int) -> None:
    """Bring a part of a file into the page cache, and wait for that."""
    if is_available():
        # `posix_fadvise` would read only the start of a long range. This copies nothing either.
        with Path(os.devnull).open("wb", buffering=0) as nowhere:
            os.sendfile(nowhere.fileno(), handle, offset, nbytes)


def release_pages(address: int, nbytes: int) -> None:
    """Make mapped pages of a file not resident. Any other memory would lose its contents."""
    _advise(address, nbytes, _MADV_DONTNEED)


def take_pages(address: int, nbytes: int) -> None:
    """Make new memory resident in one call, which is faster than a fault for each page."""
    _advise(address, nbytes, _MADV_POPULATE_WRITE)


def prefer_huge_pages(address: int, nbytes: int) -> None:
    """Request huge pages for a block that is not filled yet and will be read in random order."""
    start = address + -address % _HUGE_PAGE
    length = (address + nbytes - start) // _HUGE_PAGE * _HUGE_PAGE
    if length > 0:
        _advise(start, length, _MADV_HUGEPAGE)


def kernel_text(path: Path) -> str:
    """Return the text of a file under /proc or /sys, which is empty if it cannot be read."""
    if is_available():
        with suppress(OSError):
            return os.fsdecode(path.read_bytes())
    return ""


def kernel_lines(path: Path) -> Iterator[bytes]:
    """Yield the lines of such a file, without holding them all."""
    if is_available():
        with suppress(OSError), path.open("rb") as file:
            yield from file


def _advise(address: int, nbytes: int, advice: int) -> None:
    if is_available():
        start = address - address % mmap.PAGESIZE
        _libc().madvise(start, address + nbytes - start, advice)


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None)
    libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.fallocate.argtypes = ctypes.c_int, ctypes.c_int, ctypes.c_long, ctypes.c_long
    return libc
