"""Which file, and which part of it, lies behind an address of this process."""

import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from weakref import WeakValueDictionary

from scrimp.memory import _linux
from scrimp.utils._watched_file import WatchedFile

# Addresses, permissions, offset, device, inode and path.
_HEADING = re.compile(r"^(\w+)-(\w+) (\S{4}) (\w+) \S+ (\d+) +(/.*)$", re.MULTILINE)
_WRITTEN_PAGES = re.compile(r"^(?:Anonymous|Swap): +[1-9]", re.MULTILINE)


class Area(NamedTuple):
    """A range of addresses that is mapped from a file."""

    addresses: range
    offset: int  # in the file
    inode: int
    permissions: str
    path: str  # the file's name now, which ends in " (deleted)" if it has none


class Mapping:
    """An area, and its file as it was when the area was first seen.

    `file` is None if the bytes can be read only through the addresses.
    """

    def __init__(self, area: Area) -> None:
        self.addresses = area.addresses
        self.offset = area.offset
        self.file = _opened(area)


_in_use: WeakValueDictionary[tuple[range, int, int], Mapping] = WeakValueDictionary()


def mapping_of(area: Area) -> Mapping:
    """Return an area's mapping, which stays the same one for as long as anything holds it."""
    key = area.addresses, area.offset, area.inode
    return _in_use.get(key) or _in_use.setdefault(key, Mapping(area))


def unwritten_areas() -> list[Area]:
    """Return the areas in which this process has no page of its own, so the file has them all."""
    # psutil reads the same list, but leaves out the offsets.
    text = _listing("smaps")
    areas = []
    for heading in _HEADING.finditer(text):
        end = text.find("VmFlags:", heading.end())  # the last line about an area
        if end < 0:
            end = len(text)
        if not _WRITTEN_PAGES.search(text, heading.end(), end):
            areas.append(_area(heading))
    return areas


def whole_file_mappings() -> list[Mapping]:
    """Return the mappings like torch's, which are private and writable, from a file's start."""
    areas = (area for area in unwritten_areas() if area.permissions == "rw-p")
    return [mapping_of(area) for area in areas if area.offset == 0]


def _opened(area: Area) -> WatchedFile | None:
    if area.permissions.endswith("s"):  # this process's own writes change a shared file
        return None
    with suppress(OSError):  # as when it has no name any more, so nothing can overwrite it either
        file = WatchedFile(Path(area.path))
        # Another file may have taken the name meanwhile. Inodes cannot tell, as an overlay file
        # system gives one file two numbers.
        if area in map(_area, _HEADING.finditer(_listing("maps"))):
            return file
    return None


def _area(heading: re.Match[str]) -> Area:
    start, stop, permissions, offset, inode, path = heading.groups()
    addresses = range(int(start, 16), int(stop, 16))
    return Area(addresses, int(offset, 16), int(inode), permissions, path)


def _listing(name: str) -> str:
    return _linux.kernel_text(Path("/proc/self", name))
