"""Reading, writing and mapping a part of an open file.

POSIX's calls do each best, and Python's own stand in for them elsewhere.
"""

import ctypes
import mmap
import os
from collections.abc import Callable
from functools import cache, partial
from io import FileIO

Unmap = Callable[[], object]


def is_posix() -> bool:
    return os.name == "posix"


def read_some(file: FileIO, offset: int, target: memoryview) -> int:
    """Read into the start of `target`, and return the number of bytes."""
    if is_posix():  # threads and forked processes would share a file position
        return os.preadv(file.fileno(), [target], offset)
    file.seek(offset)
    return file.readinto(target) or 0


def write_some(file: FileIO, offset: int, source: memoryview) -> int:
    """Write the start of `source`, and return the number of bytes."""
    if is_posix():
        return os.pwrite(file.fileno(), source, offset)
    file.seek(offset)
    return file.write(source)


def map_shared(file: FileIO, offset: int, nbytes: int) -> tuple[int, Unmap]:
    """Map a part of a file for reading and writing. Return its address, and how to unmap it."""
    if not is_posix():
        mapping = mmap.mmap(file.fileno(), nbytes, offset=offset)
        return ctypes.addressof(ctypes.c_char.from_buffer(mapping)), mapping.close
    # Python's own mmap would hold a file descriptor for each mapping.
    access = mmap.PROT_READ | mmap.PROT_WRITE
    address = _libc().mmap(None, nbytes, access, mmap.MAP_SHARED, file.fileno(), offset)
    if address == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return address, partial(_libc().munmap, address, nbytes)


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    span = ctypes.c_void_p, ctypes.c_size_t
    libc.mmap.argtypes = *span, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
    libc.mmap.restype = ctypes.c_void_p
    libc.munmap.argtypes = span
    return libc
