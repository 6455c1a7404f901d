"""What a forked process cannot use: its parent's threads, and the locks that they held."""

import logging
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from scrimp.errors import ScrimpError

_log = logging.getLogger("scrimp")
_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC, in the flags of /proc/PID/stat
_FLAGS_FIELD = 6  # in that file, counted from 0 after the program's name
_IMPORTER = os.getpid()
_openmp_loader: int | None = None  # a process that is known to have loaded OpenMP itself
_has_kernels = False  # whether the compiled kernels have loaded it, here or before a fork
# The process of each thread that has a turn or waits for one. A fork copies this as it is.
_in_turns: dict[object, int] = {}


def before_loading_torch() -> None:
    """Note if this process is about to load torch, and so has inherited none of its threads."""
    global _openmp_loader
    if "torch" not in sys.modules and not _has_kernels:
        _openmp_loader = os.getpid()


def before_loading_kernels() -> None:
    """The same for the compiled kernels, which start the same threads without torch."""
    global _has_kernels
    before_loading_torch()
    _has_kernels = True


def usable_threads(asked: int | None) -> int | None:
    """Return `asked`, or 1 if more threads could hang.

    GNU OpenMP keeps a pool of threads for each thread that calls it. A fork copies the pool without
    its threads, so the next parallel operation waits for ever. Nothing tells whether there was a
    pool, so any fork after it may have been loaded counts. A thread started later has its own.
    """
    is_the_copied_thread = threading.get_native_id() == os.getpid()
    if asked == 1 or not is_the_copied_thread or not _may_have_inherited_openmp():
        return asked
    _say_why_one_thread()
    return 1


class Turns:
    """A lock that raises, where a plain one would hang, if it was held when the process forked."""

    def __init__(self) -> None:
        self._lock = threading.Lock()

    @contextmanager
    def taken(self) -> Iterator[None]:
        # Work under any lock counts, as all of them share the workspace and the kernels' locks.
        if any(process != os.getpid() for process in list(_in_turns.values())):
            raise ScrimpError(
                "This process was forked while another thread was loading or translating, so it "
                "has that work half done. Fork while no thread does, or start processes with "
                "multiprocessing's spawn method."
            )
        ticket = object()
        try:
            _in_turns[ticket] = os.getpid()
            with self._lock:
                yield
        finally:
            _in_turns.pop(ticket, None)


def _may_have_inherited_openmp() -> bool:
    if os.getpid() == _openmp_loader:
        return False
    return os.getpid() != _IMPORTER or _is_a_fork()


def _is_a_fork() -> bool:
    """Ask the kernel, for a fork that happened before this module was imported."""
    try:
        after_name = Path("/proc/self/stat").read_bytes().rpartition(b")")[2]
    except OSError:
        return False
    flags = int(after_name.split()[_FLAGS_FIELD])
    return bool(flags & _FORKED_WITHOUT_EXEC)


@cache
def _say_why_one_thread() -> None:
    _log.warning(
        "This process was forked, and OpenMP's threads do not survive that, so scrimp uses one. "
        "For more, start processes with multiprocessing's spawn method."
    )
