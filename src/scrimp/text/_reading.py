"""Reading lines from a file or a stream in bounded memory. All input text comes through here."""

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
LANGUAGE = r"[A-Za-z]{2,3}(?:[-_][A-Za-z0-9]{2,8})?"  # a language code in a file or column name
_Item = TypeVar("_Item")
_USUAL_LINE = 1000  # characters. A longer line is normalised in runs of this length.
_LINE_BYTES_PER_CHAR = 64  # for a line's copies, words and tokens
_ITEM_CHARS = 64  # what an item counts for beyond its text, so that short lines count too
_RUN = re.compile(rf"(?s).{{1,{_USUAL_LINE}}}(?:\s|$)|.{{1,{_USUAL_LINE}}}")
NO_BREAK_SPACES = "\u00a0\u202f"
_ODD_SPACE = re.compile(rf"\s{{2,}}|[^\S {NO_BREAK_SPACES}]")


def clean(line: str) -> str:
    """Normalise a line for the model: composed accents (NFC), and single spaces between words.

    A no-break space stays, if it is alone between two words.
    """
    line = line.removeprefix("\ufeff")  # concatenating files leaves byte order marks
    if len(line) <= _USUAL_LINE and "\u00a0" not in line and "\u202f" not in line:
        return " ".join(unicodedata.normalize("NFC", line).split())
    # NFC takes quadratic time on a run of accents, and `split` takes many times the line's memory.
    composed = "".join(unicodedata.normalize("NFC", run) for run in _RUN.findall(line))
    return _ODD_SPACE.sub(" ", composed).strip()


def shortened(text: str, chars: int = 60) -> str:
    """Clean a user's text and truncate it to `chars` characters, for quoting in a message."""
    if len(text) <= chars:
        return clean(text)
    return clean(text[: chars - 1]) + "…"


def printable(text: str) -> str:
    """Spell each character that a file or a terminal would act on as Python escapes it."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def fault(file: Path | str, line: int, message: str) -> InputError:
    """Return an `InputError` that names the file and the line."""
    return InputError(f"{file}, line {line}: {message}")


def line_bytes(longest_line: int) -> int:
    """Return the peak bytes of a line's copies, words and tokens, beyond those of a usual block."""
    return _LINE_BYTES_PER_CHAR * max(0, longest_line - BLOCK // 4)


def windows(
    items: Iterable[_Item], chars: Callable[[_Item], int], most: int = 2 * BLOCK
) -> Iterator[list[_Item]]:
    """Group items into lists of about `most` characters.

    A list is long enough to be worth sorting by length, and short enough to keep in memory.
    """
    window: list[_Item] = []
    held = 0
    for item in items:
        window.append(item)
        held += chars(item) + _ITEM_CHARS
        if held >= most:
            yield window
            window = []
            held = 0
    if window:
        yield window


def require_regular(path: Path) -> None:
    """Raise `InputError` if `path` is a pipe or anything else that cannot be read twice."""
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a regular file. It is read more than once, so save it.")


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    return chain.from_iterable(read_blocks(path, encoding))


def first_characters(path: Path, encoding: str) -> str:
    """Return a file's first two characters that are not spaces, however long its lines are."""
    found = ""
    with opened(path) as stream:
        for text, problem in decode(stream, encoding):
            words = text.replace("\ufeff", "").split(maxsplit=2)
            found += "".join(words)[:2]
            if problem:  # so that a file that cannot be decoded does not pass for an empty one
                found += "?"
            if len(found) > 1 or problem:
                break
    return found[:2]


def read_blocks(path: Path, encoding: str) -> Iterator[list[str]]:
    """Yield the lines of a file, which may be compressed, a block at a time."""
    with opened(path) as stream:
        yield from stream_blocks(stream, str(path), encoding)


def stream_blocks(stream: io.BufferedIOBase, name: str, encoding: str) -> Iterator[list[str]]:
    """Yield blocks of lines as soon as they arrive, without their line endings.

    Only LF ends a line, so that a stray CR or a Unicode separator cannot shift one side of a corpus
    against the other. CR ends lines only in a file that has no LF in its first MiB.
    """
    count = 0
    pending = ""  # the start of a line that has not ended yet
    ending = ""  # until the file shows which it has
    for text, problem in decode(stream, encoding):
        pending += text
        last = not text
        if not ending and "\n" in text:
            ending = "\n"
        elif not ending and "\r" in pending and (last or len(pending) > LONGEST_LINE):
            ending = "\r"
        *lines, pending = pending.split(ending or "\n")
        if problem:
            raise fault(name, count + len(lines) + 1, problem)
        if last and pending:
            lines.append(pending)
        # Only a line that began in an earlier block can be too long.
        if lines:
            _require_short(lines[0], name, count + 1)
        _require_short(pending, name, count + len(lines) + 1)
        if lines:
            count += len(lines)
            yield [line.removesuffix("\r") for line in lines]


def _require_short(line: str, name: str, number: int) -> None:
    if len(line) > LONGEST_LINE:
        reason = f"this line is longer than the limit of {LONGEST_LINE:,} characters"
        raise fault(name, number, f"{reason}. Put one sentence on each line.")
