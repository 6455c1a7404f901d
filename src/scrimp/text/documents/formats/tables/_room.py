"""A limit on how much a table may grow, as the budget allows for it by the size of its file."""

from pathlib import Path

from scrimp.errors import InputError
from scrimp.text._whole_files import parsed_bytes

_BYTES_PER_CHAR = 12  # a few copies, each of up to four bytes


class Room:
    """A small file can stand for much text: by sharing one string, or by leaving cells out."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._chars = parsed_bytes(path) // _BYTES_PER_CHAR

    def take(self, chars: int) -> None:
        self._chars -= chars
        if self._chars < 0:
            raise InputError(
                f"{self._path} would grow to many times its size, with texts that it repeats or "
                "cells that it leaves out. Give --output a .txt file, for the translations alone."
            )
