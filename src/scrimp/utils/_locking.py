"""Exclusive locks on files and folders, which the system releases however the process ends."""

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
        is_ours = True
        try:
            handle = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, handle)
            _flock(handle, wait=False)
        except BlockingIOError:
            is_ours = False
        except (OSError, ImportError) as error:  # some network file systems, and Windows
            _log.warning(f"Cannot lock {folder} ({error}). Let no other command write in it.")
        yield is_ours


def lock_file(handle: int, *, wait: bool) -> bool:
    """Lock an open file until it is closed. Return False if another holder has the lock.

    Where locks are not supported, return True.
    """
    try:
        _flock(handle, wait=wait)
    except BlockingIOError:
        return False
    except (OSError, ImportError):
        pass
    return True


def _flock(handle: int, *, wait: bool) -> None:
    import fcntl

    fcntl.flock(handle, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
