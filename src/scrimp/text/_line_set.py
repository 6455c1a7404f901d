"""A set of lines that takes the same small memory, however many there are."""

import hashlib
from typing import BinaryIO

_SLOT_BYTES = 12  # so that not even billions of lines have two with one hash
_EMPTY = bytes(_SLOT_BYTES)
_HINTS = 2**18


class LineSet:
    """A hash table of up to `most` lines, in `file`, which is empty and unbuffered.

    The file is read and never mapped, since mapped pages count as resident.
    """

    def __init__(self, file: BinaryIO, most: int) -> None:
        self._file = file
        self._slots = 4 * most + 1  # with most slots empty, a search usually takes one read
        file.truncate(self._slots * _SLOT_BYTES)
        # Most lines that are asked for are absent, and a zero here says so without a read.
        self._hints = bytearray(_HINTS)

    def add(self, line: str) -> None:
        self._hints[hash(line) % _HINTS] = 1
        key = _key(line)
        slot, is_there = self._find(key)
        if not is_there:
            self._file.seek(slot * _SLOT_BYTES)
            self._file.write(key)

    def __contains__(self, line: str) -> bool:
        if not self._hints[hash(line) % _HINTS]:
            return False
        _, is_there = self._find(_key(line))
        return is_there

    def _find(self, key: bytes) -> tuple[int, bool]:
        """Return the slot that has `key` or else should get it, and whether it has it."""
        slot = int.from_bytes(key) % self._slots
        while True:
            self._file.seek(slot * _SLOT_BYTES)
            found = self._file.read(_SLOT_BYTES)
            if found in (key, _EMPTY):
                return slot, found == key
            slot = (slot + 1) % self._slots


def _key(line: str) -> bytes:
    return hashlib.blake2b(line.encode(), digest_size=_SLOT_BYTES).digest()
