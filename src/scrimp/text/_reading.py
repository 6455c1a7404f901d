"""The one way that text comes in: lines from a file or a stream, in bounded memory."""

import io
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import TypeVar

from scrimp.errors import InputError
from scrimp.memory._sizes import MIB
from scrimp.text._encoding import BLOCK, decode, opened

LONGEST_LINE = MIB
LANGUAGE = r"[A-Za-z]{2,3}(?:[-_][A-Za-z0-9]{2,8})?"  # in the name of a file or a column
_Item = TypeVar("_Item")
_USUAL_LINE = 1000
_RUN = re.compile(rf"(?s).{{1,{_USUAL_LINE}}}(?:\s|$)|.{{1,{_USUAL_LINE}}}")
_ODD_SPACE = re.compile(r"\s{2,}|[^\S ]")


def clean(line: str) -> str:
    """The form that models see: composed accents, and single spaces between words."""
    line = line.removeprefix("\ufeff")  # left by joining files
    if len(line) <= _USUAL_LINE:
        return " ".join(unicodedata.normalize("NFC", line).split())
    # Composing is quadratic in a run of accents, and a list of words is many times the line's size.
    composed = "".join(unicodedata.normalize("NFC", run) for run in _RUN.findall(line))
    return _ODD_SPACE.sub(" ", composed).strip()


def shortened(text: str, chars: int = 60) -> str:
    """A user's text, fit to quote in a message."""
    return clean(text) if len(text) <= chars else clean(text[: chars - 1]) + "…"


def line_bytes(longest_line: int) -> int:
    """The most that one line holds beyond a usual block: its copies, its words and its tokens."""
    return 64 * max(0, longest_line - BLOCK // 4)


def windows(
    items: Iterable[_Item], chars: Callable[[_Item], int], most: int = 2 * BLOCK
) -> Iterator[list[_Item]]:
    """Runs of items that are long enough to sort by length, and short enough to hold."""
    window: list[_Item] = []
    held = 0
    for item in items:
        window.append(item)
        held += chars(item) + 64  # so that short lines are not free
        if held >= most:
            yield window
            window, held = [], 0
    if window:
        yield window


def require_regular(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a regular file. It is read more than once, so save it.")


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    return chain.from_iterable(read_blocks(path, encoding))


def read_blocks(path: Path, encoding: str) -> Iterator[list[str]]:
    """The lines of a file, which may be compressed, a block at a time."""
    with opened(path) as stream:
        yield from stream_blocks(stream, str(path), encoding)


def stream_blocks(stream: io.BufferedIOBase, name: str, encoding: str) -> Iterator[list[str]]:
    """Lines as soon as they arrive, without their ends.

    Only LF ends a line, so that a stray CR or a Unicode separator cannot shift one side of a
    corpus against the other. CR does so only in a file that has no LF (in its first MiB).
    """
    count, pending, ending = 0, "", ""
    for text, fault in decode(stream, encoding):
        pending += text
        last = not text
        if not ending and "\n" in text:
            ending = "\n"
        elif not ending and "\r" in pending and (last or len(pending) > LONGEST_LINE):
            ending = "\r"
        *lines, pending = pending.split(ending or "\n")
        if fault:
            raise InputError(f"{name}, line {count + len(lines) + 1}: {fault}")
        if last and pending:
            lines.append(pending)
        # Only a line that began in an earlier block can be too long.
        for number, line in ((1, lines[0] if lines else ""), (len(lines) + 1, pending)):
            if len(line) > LONGEST_LINE:
                raise InputError(
                    f"{name}, line {count + number}: this line is longer than the limit of "
                    f"{LONGEST_LINE:,} characters. Put one sentence on each line."
                )
        if lines:
            count += len(lines)
            yield [line.removesuffix("\r") for line in lines]
