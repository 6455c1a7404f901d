"""The one way that text comes in: lines from a file or a stream, in bounded memory."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import unicodedata
import zlib
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from scrimp.errors import InputError
from scrimp.memory._sizes import KIB, MIB

LONGEST_LINE = MIB
_BLOCK = 64 * KIB
_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_BOMS = (  # UTF-32 comes first, as its little-endian mark begins with UTF-16's
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
    ((codecs.BOM_UTF8,), "utf-8-sig"),
)
_ODD_SPACE = re.compile(r"\s{2,}|[^\S ]")


def clean(line: str) -> str:
    """The form that models see: composed accents, and single spaces between words."""
    return _joined(unicodedata.normalize("NFC", line))


def _joined(line: str) -> str:
    if len(line) > _BLOCK:  # a list of its words would be many times its size
        return _ODD_SPACE.sub(" ", line).strip()
    return " ".join(line.split())


def line_bytes(longest_line: int) -> int:
    """The most that one line holds beyond a usual block: its copies, its words and its tokens."""
    return 64 * max(0, longest_line - _BLOCK // 4)


def uncompressed_name(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in _OPENERS else path


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    return chain.from_iterable(read_blocks(path, encoding))


def read_blocks(path: Path, encoding: str) -> Iterator[list[str]]:
    """The lines of a file, which may be compressed, a block at a time."""
    try:
        with _OPENERS.get(path.suffix.lower(), open)(path, "rb") as stream:
            yield from stream_blocks(stream, str(path), encoding)
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(
            f"Cannot read {path}: {reason}. Check the path, and that the file is whole."
        ) from error


def stream_blocks(stream: io.BufferedIOBase, name: str, encoding: str) -> Iterator[list[str]]:
    """Lines as soon as they arrive, without their ends.

    Only LF ends a line, so that a stray CR or a Unicode separator cannot shift one side of a
    corpus against the other. CR does so only in a file that has no LF (in its first MiB).
    """
    count, pending, ending = 0, "", ""
    for text, fault in _decode(stream, encoding):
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


def _decode(stream: io.BufferedIOBase, encoding: str) -> Iterator[tuple[str, str | None]]:
    """Runs of text, each with the fault that ends it, if any. An empty run marks the end."""
    data = stream.read1(_BLOCK)
    while 0 < len(data) < 4 and data[0] in b"\x00\xef\xfe\xff" and (more := stream.read1(_BLOCK)):
        data += more  # a pipe may hand over a byte order mark in parts
    encoding = next((name for marks, name in _BOMS if data.startswith(marks)), encoding)
    decoder = codecs.getincrementaldecoder(encoding)()
    while True:
        text, fault = _decode_block(decoder, data, encoding)
        if "\0" in text:
            text = text[: text.index("\0")]
            fault = (
                "there is a NUL character, so this is not a text file. If it is compressed, end "
                "its name with .gz, .bz2 or .xz; if it is UTF-16, pass --encoding utf-16-le."
            )
        if text or fault or not data:
            yield text, fault
        if not data:
            return
        data = stream.read1(_BLOCK)


def _decode_block(
    decoder: codecs.IncrementalDecoder, data: bytes, encoding: str
) -> tuple[str, str | None]:
    state = decoder.getstate()
    try:
        return decoder.decode(data, final=not data), None
    except UnicodeError:
        decoder.setstate(state)
    good = []  # go again byte by byte, to find the line
    try:
        for index in range(len(data)):
            good.append(decoder.decode(data[index : index + 1]))
    except UnicodeError:
        pass
    return "".join(good), (
        f"these bytes are not {encoding} text. Save the file as UTF-8, or name its encoding, "
        "as in --encoding cp1252."
    )
