"""Exclusive locks on files and folders, which the system releases however the process ends.

Each is on the file or folder itself. `filelock.FileLock` would make a lock file beside it, which
a read-only folder cannot take, and which a file's other names would not share.
"""

import errno
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

_log = logging.getLogger("scrimp")


@contextmanager
def locked(folder: Path) -> Iterator[bool]:
    """Try to lock `folder`, and yield False if another process holds the lock.

    Where locks are not supported, log a warning and yield True.
    """
    with ExitStack() as stack:
        try:
            handle = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, handle)
            is_ours = _lock(handle, wait=False)
        except OSError as error:  # some network file systems, and Windows
            _log.warning(f"Cannot lock {folder} ({error}). Let no other command write in it.")
            is_ours = True
        yield is_ours


def lock_file(handle: int, *, wait: bool) -> bool:
    """Lock an open file until it is closed. Return False if another holder has the lock.

    Where locks are not supported, return True.
    """
    try:
        return _lock(handle, wait=wait)
    except OSError:
        return True


def _lock(handle: int, *, wait: bool) -> bool:
    import filelock  # which is slow to load, and which a reader does not need

    # A lock of Windows also bars reading, and a writer compares its locked file with the old one.
    if not filelock.has_fcntl:
        raise OSError(errno.ENOSYS, "this system has no advisory locks")
    return filelock.lock_descriptor(handle, blocking=wait)
