"""Reading a file for a long time, while another program may overwrite it."""

import os
import weakref
from pathlib import Path

from scrimp.errors import ScrimpError


class WatchedFile:
    """A file that gives the bytes it had when it was opened, or raises `ScrimpError`.

    It stays open, so it does no harm to remove it, or to rename another file to its name.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = path.open("rb", buffering=0)
        weakref.finalize(self, self._file.close).atexit = False
        self._opened = os.fstat(self._file.fileno())
        self.size = self._opened.st_size

    def read(self, offset: int, target: memoryview) -> None:
        """Fill `target` with the bytes that start at `offset`."""
        while target:
            count = self._read_some(offset, target)
            if not count:
                raise self._changed()
            target = target[count:]
            offset += count
        # A write stamps the file before it changes a byte, so the check has to come last.
        self.require_unchanged()

    def require_unchanged(self) -> None:
        now = os.fstat(self._file.fileno())
        before = self._opened
        if (now.st_size, now.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
            raise self._changed()
        # `cp -p` may put the same modification time back, but it cannot set this one.
        if now.st_ctime_ns != before.st_ctime_ns and not self._has_new_name_or_rights(now):
            raise self._changed()

    def _has_new_name_or_rights(self, now: os.stat_result) -> bool:
        """Return whether something other than a write explains a new status time."""
        for field in "st_nlink", "st_mode", "st_uid", "st_gid":
            if getattr(now, field) != getattr(self._opened, field):
                return True
        try:
            return not os.path.samestat(now, self.path.stat())
        except OSError:
            return True

    def _read_some(self, offset: int, target: memoryview) -> int:
        if hasattr(os, "preadv"):  # threads and forked processes would share a file position
            return os.preadv(self._file.fileno(), [target], offset)
        self._file.seek(offset)
        return self._file.readinto(target)

    def _changed(self) -> ScrimpError:
        return ScrimpError(
            f"{self.path} was changed while its weights were in use. Start again when it is whole. "
            "To replace a file that is in use, write the new one beside it and then rename it."
        )
