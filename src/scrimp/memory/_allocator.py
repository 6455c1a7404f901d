"""Control of the host's allocators. The glibc calls do nothing with another C library."""

import ctypes
import gc
import mmap
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from scrimp.memory._sizes import MIB

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8
_USUAL_MMAP_MAX = 65536
_MOST_MMAP_THRESHOLD = 32 * MIB  # glibc's own upper limit
_NEVER_TRIM = 2047 * MIB  # about the most that `mallopt`'s int can hold


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def tune_allocator(threads: int = 1) -> None:
    """Make glibc keep small blocks for reuse and free large ones at once, process-wide.

    By default, glibc raises its mmap threshold to 32 MiB and strands freed tensors in its heap. A
    low threshold costs a page fault for every page of every temporary. The threshold set here is
    just above the scratch that kernels allocate on each call, which grows with `threads`.
    """
    libc = _glibc()
    if libc:
        threshold = min(max(2, threads) * MIB, _MOST_MMAP_THRESHOLD)
        libc.mallopt(_M_MMAP_THRESHOLD, threshold)
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * threshold)
        libc.mallopt(_M_ARENA_MAX, 1)  # trimming does not shrink the heaps of other threads


@contextmanager
def keeping_freed_memory(threads: int) -> Iterator[None]:
    """Make glibc keep freed memory for reuse, for a caller that trims the heap itself.

    On exit, apply the settings of `tune_allocator` and trim the heap.
    """
    libc = _glibc()
    if libc:
        libc.mallopt(_M_MMAP_MAX, 0)  # so that the largest blocks are reused too
        libc.mallopt(_M_TRIM_THRESHOLD, _NEVER_TRIM)
    try:
        yield
    finally:
        if libc:
            libc.mallopt(_M_MMAP_MAX, _USUAL_MMAP_MAX)
        tune_allocator(threads)
        trim_heap()


@contextmanager
def without_collecting() -> Iterator[None]:
    """Pause the garbage collector, which otherwise takes a quarter of the time to import torch."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on and not gc.get_freeze_count():
            gc.freeze()  # freezing and unfreezing ages all objects, so young scans skip them
            gc.unfreeze()
        if was_on:
            gc.enable()


def untouched_zeros(nbytes: int) -> mmap.mmap:
    """Return zeroed pages that take no memory until they are written.

    On Linux, this holds only for a private mapping.
    """
    if hasattr(mmap, "MAP_PRIVATE"):
        return mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    return mmap.mmap(-1, nbytes)


def trim_heap() -> None:
    """Return every free page of the heap to the system."""
    libc = _glibc()
    if libc:
        libc.malloc_trim(0)
