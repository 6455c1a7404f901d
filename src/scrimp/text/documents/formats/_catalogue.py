"""What translating asks of a message catalogue, beyond what it asks of other documents."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from scrimp.errors import InputError
from scrimp.text._whole_files import parsed_bytes, whole_bytes
from scrimp.text.documents.formats._document import Message

_Parsed = TypeVar("_Parsed")
_log = logging.getLogger("scrimp")


class Translation(NamedTuple):
    text: str
    reasons: Sequence[str] = ()  # to check it


class Finding(NamedTuple):
    """A reason to check a place in the output."""

    line: int
    reason: str
    id: str | None = None


class Catalogue(ABC):
    """The messages of a file, added to those of an earlier catalogue that it is written onto."""

    messages: list[Message]  # the texts that still need a translation
    holds_earlier = False  # whether nothing of the earlier catalogue is lost
    has_short_ids = True  # whether ids are names, and not the messages themselves
    part_marks: bytes  # each of these starts a small part of the file, such as an element
    part_bytes: int  # that such a part takes with its translation and notes, beyond its text

    @classmethod
    def held_bytes(cls, path: Path) -> int:
        """Return the memory that translating a file takes. Refuse one that is too large."""
        data = whole_bytes(path)
        parts = sum(data.count(mark) for mark in cls.part_marks)
        return parsed_bytes(path) + parts * cls.part_bytes

    @abstractmethod
    def finished(self, translations: Sequence[Translation]) -> tuple[bytes, Iterable[Finding]]:
        """Return the file with a translation for each of `messages`, and what to check in it."""


def read_earlier(path: Path | None, read: Callable[[Path], _Parsed]) -> _Parsed | None:
    """Return the catalogue that is to be updated, or None if there is none that can be read."""
    if path is None:
        return None
    try:
        return read(path)
    except InputError as error:
        _log.warning(f"{error} As it cannot be updated, a new file is made.")
        return None
