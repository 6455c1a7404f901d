"""Control of the host's allocators. What is meant for glibc does nothing with another C library."""

import ctypes
import gc
import mmap
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from scrimp.memory._sizes import MIB, round_up

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8
_USUAL_MMAP_MAX = 65536
_MADV_HUGEPAGE = 14
_HUGE_PAGE = 2 * MIB


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def tune_allocator(threads: int = 1) -> None:
    """Keep small blocks for reuse and hand large ones straight back, for the whole process.

    Left alone, glibc raises its threshold to 32 MiB and strands freed tensors in its heap. A low
    threshold costs a page fault for every page of every temporary. This one sits just above the
    scratch that kernels allocate on each call, which grows with the threads.
    """
    if libc := _glibc():
        threshold = min(max(2, threads), 32) * MIB
        libc.mallopt(_M_MMAP_THRESHOLD, threshold)
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * threshold)
        libc.mallopt(_M_ARENA_MAX, 1)  # trimming does not shrink the heaps of other threads


@contextmanager
def keeping_freed_memory(threads: int) -> Iterator[None]:
    """For a caller that trims the heap itself. Afterwards it is as `tune_allocator` leaves it."""
    if libc := _glibc():
        libc.mallopt(_M_MMAP_MAX, 0)  # so that the largest blocks are reused too
        libc.mallopt(_M_TRIM_THRESHOLD, 2047 * MIB)
    try:
        yield
    finally:
        if libc:
            libc.mallopt(_M_MMAP_MAX, _USUAL_MMAP_MAX)
        tune_allocator(threads)
        trim_heap()


@contextmanager
def without_collecting() -> Iterator[None]:
    """For importing torch, a quarter of which is Python searching its new objects for garbage."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on and not gc.get_freeze_count():
            gc.freeze()  # these two count all objects as old, which spares the young searches too
            gc.unfreeze()
        if was_on:
            gc.enable()


def prefer_huge_pages(address: int, nbytes: int) -> None:
    """For a block that is yet to be filled, and will then be read at random places."""
    start = round_up(address, _HUGE_PAGE)
    length = (address + nbytes - start) // _HUGE_PAGE * _HUGE_PAGE
    if (libc := _glibc()) and length > 0:
        libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), _MADV_HUGEPAGE)


def untouched_zeros(nbytes: int) -> mmap.mmap:
    """Pages that take no memory while they are only read. Linux needs them to be private."""
    private = {"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}
    return mmap.mmap(-1, nbytes, **private)


def trim_heap() -> None:
    """Return every free page of the heap to the system."""
    if libc := _glibc():
        libc.malloc_trim(0)
