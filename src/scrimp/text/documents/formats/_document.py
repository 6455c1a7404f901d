"""What translating asks of a file that comes back as a file."""

import codecs
from pathlib import Path
from typing import NamedTuple, Protocol

from scrimp.text._encoding import opened


class Message(NamedTuple):
    line: int
    text: str


class Document(Protocol):
    messages: list[Message]  # those that still need a translation

    def written(self, translations: list[str]) -> bytes:
        """Return the file with a translation for each of `messages`."""


def spliced(text: str, changes: list[tuple[int, int, str]]) -> str:
    """Return `text` with each range replaced. The ranges are in order."""
    parts, at = [], 0
    for start, end, new in changes:
        parts += [text[at:start], new]
        at = end
    return "".join([*parts, text[at:]])


def encoded_like(text: str, path: Path) -> bytes:
    """Return UTF-8, with a byte order mark if `path` has one."""
    with opened(path) as stream:
        has_mark = stream.read(3).startswith(
            (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        )
    return text.encode("utf-8-sig" if has_mark else "utf-8", "backslashreplace")


class LineCounter:
    """Gives the line of each offset into a text, for offsets that come in order."""

    def __init__(self, text: str) -> None:
        self._text, self._at, self._line = text, 0, 1

    def __call__(self, offset: int) -> int:
        self._line += self._text.count("\n", self._at, offset)
        self._at = offset
        return self._line
