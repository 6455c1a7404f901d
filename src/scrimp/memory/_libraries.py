"""The pages of shared libraries that the kernel has evicted from this process.

Linux drops code that has not run lately, and reads it back when it next runs. The room that this
leaves is only lent: torch's libraries can shrink by 80 MiB during one slow update, and a process
that fills the room passes its budget when they return.
"""

import time
from pathlib import Path

import psutil

from scrimp.memory._linux import kernel_lines
from scrimp.memory._sizes import KIB, MIB

# Listing the mappings takes milliseconds, so it is done only after a change, and not too often.
_SMALLEST_CHANGE = MIB
_SHORTEST_WAIT_SECONDS = 1.0


class LibraryPages:
    """The high-water mark of the resident pages of this process's shared libraries."""

    def __init__(self) -> None:
        self._most = 0
        self._mapped_when_listed = 0
        self._next_listing = 0.0

    def evicted_bytes(self) -> int:
        """Return how far the resident pages of all mapped files have fallen below the mark."""
        mapped = int(getattr(psutil.Process().memory_info(), "shared", 0))  # only Linux has it
        changed = abs(mapped - self._mapped_when_listed) >= _SMALLEST_CHANGE
        if changed and time.monotonic() >= self._next_listing:
            self._most = max(self._most, _resident_library_bytes())
            self._mapped_when_listed = mapped
            self._next_listing = time.monotonic() + _SHORTEST_WAIT_SECONDS
        return max(0, self._most - mapped)


def _resident_library_bytes() -> int:
    """Other mapped files are left out, as a checkpoint's pages do not return once it is closed."""
    kib = 0
    in_library = False
    # psutil's `memory_maps` holds the whole listing, which is megabytes.
    for line in kernel_lines(Path("/proc/self/smaps")):
        if not line[:1].isupper():  # a mapping's first line starts with its address
            in_library = b".so." in line or line.endswith(b".so\n")
        elif in_library and line.startswith(b"Rss:"):
            kib += int(line.split()[1])
        elif in_library and line.startswith(b"Anonymous:"):
            kib -= int(line.split()[1])
    return kib * KIB


LIBRARY_PAGES = LibraryPages()
