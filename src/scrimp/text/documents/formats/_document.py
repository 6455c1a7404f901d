"""What translating asks of a file that comes back as a file."""

import codecs
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Protocol

from scrimp.text._encoding import opened

Change = tuple[int, int, str]  # a range of a text, and what replaces it


class Message(NamedTuple):
    line: int
    text: str


class Document(Protocol):
    messages: list[Message]  # those that still need a translation

    def written(self, translations: list[str]) -> bytes:
        """Return the file with a translation for each of `messages`."""


def spliced(text: str, changes: list[Change]) -> str:
    """Return `text` with each range replaced. The ranges are in order."""
    parts = []
    at = 0
    for start, end, new in changes:
        parts += [text[at:start], new]
        at = end
    return "".join([*parts, text[at:]])


def ends_after(changes: list[Change]) -> Iterator[int]:
    """Yield the offset at which each change ends, once all have been made."""
    growth = 0
    for start, end, new in changes:
        growth += len(new) - (end - start)
        yield end + growth


def encoded_like(text: str, path: Path) -> bytes:
    """Return UTF-8, with a byte order mark if `path` has one."""
    with opened(path) as stream:
        has_mark = stream.read(3).startswith(
            (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        )
    encoding = "utf-8-sig" if has_mark else "utf-8"
    return text.encode(encoding, "backslashreplace")


class LineCounter:
    """Gives the line of each offset into a text, for offsets that come in order."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._at = 0
        self._line = 1

    def __call__(self, offset: int) -> int:
        self._line += self._text.count("\n", self._at, offset)
        self._at = offset
        return self._line
