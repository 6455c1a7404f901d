"""Control of glibc's malloc. With any other C library these functions do nothing."""

import ctypes
import platform
from functools import cache

from scrimp.memory._sizes import MIB

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8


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


def trim_heap() -> None:
    """Return every free page of the heap to the system."""
    if libc := _glibc():
        libc.malloc_trim(0)
