"""An exclusive lock on a folder, which the system releases however the process ends."""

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
            import fcntl

            stack.callback(os.close, handle := os.open(folder, os.O_RDONLY))
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            is_ours = False
        except (OSError, ImportError) as error:  # some network file systems, and Windows
            _log.warning(f"Cannot lock {folder} ({error}). Start no other run in it.")
        yield is_ours
