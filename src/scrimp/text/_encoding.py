"""Decompressing and decoding files. A wrong encoding is refused, and never replaced by a guess."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from scrimp.errors import InputError
from scrimp.memory._sizes import KIB, MIB

BLOCK = 64 * KIB
_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_BOMS = (  # UTF-32 comes first, as its little-endian mark begins with UTF-16's
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
    ((codecs.BOM_UTF8,), "utf-8-sig"),
)
_LONGEST_BOM = 4
_BOM_STARTS = b"\x00\xef\xfe\xff"
_BYTES_PER_CHAR = 4  # the most in any UTF
_BZ2_BYTES = 4 * MIB  # for its largest block, of 900 kB
_BZ2_BYTES_PER_BYTE = 5  # of a smaller block
_XZ_WINDOWS = [(1 << power) * MIB + MIB // 8 for power in range(8)]  # `xz -9` uses 64 MiB
_NUL = (
    "there is a NUL character, so this is not a text file. If it is compressed, end its name with "
    ".gz, .bz2 or .xz; if it is UTF-16, pass --encoding utf-16-le; if it is a spreadsheet, save "
    "it as CSV."
)
_CP1252_ONLY = re.compile("[\x80-\x84\x86-\x9f]")  # in Latin-1 these are unused control codes


def uncompressed_name(path: Path) -> Path:
    """Return `path` without its compression suffix, if it has one."""
    if path.suffix.lower() in _OPENERS:
        return path.with_suffix("")
    return path


def suffix_of(path: Path) -> str:
    """Return the suffix that tells a file's format, in lower case: `.csv` for `a.CSV.gz`."""
    return uncompressed_name(path).suffix.lower()


@contextmanager
def opened(path: Path) -> Iterator[io.BufferedIOBase]:
    """Open a file for reading bytes, and decompress it if its suffix says so."""
    try:
        decompressor_bytes(path, 0)
        with _OPENERS.get(path.suffix.lower(), open)(path, "rb") as stream:
            yield stream
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(
            f"Cannot read {path}: {reason}. Check the path, and that the file is complete."
        ) from error


def decompressor_bytes(path: Path, chars: int) -> int:
    """Return the bytes that the decompressor needs to read `chars` characters of a file."""
    kind = path.suffix.lower()
    most = _BYTES_PER_CHAR * chars + BLOCK
    if kind == ".bz2":
        return min(_BZ2_BYTES, _BZ2_BYTES_PER_BYTE * most)
    if kind != ".xz" or not path.is_file():
        return 0
    with path.open("rb") as file:
        head = file.read(KIB)
    for window in _XZ_WINDOWS:
        try:
            lzma.LZMADecompressor(memlimit=window).decompress(head, 1)
        except lzma.LZMAError as error:
            if "limit" in str(error):
                continue
        return min(window, most)  # any other error is reported when the file is read
    raise InputError(f"{path} needs over 128 MiB to decompress. Compress it again with xz -6.")


def reader_bytes(path: Path) -> int:
    """Return the bytes that the decompressor needs to read a whole file.

    The file is read only as far as that figure can still grow.
    """
    most = decompressor_bytes(path, chars=2**40)  # for a file of any length
    count = 0
    if most and path.is_file():
        with opened(path) as stream:
            while count < most:
                data = stream.read1(BLOCK)
                if not data:
                    break
                count += len(data)
    return min(most, decompressor_bytes(path, count))


def decode(stream: io.BufferedIOBase, encoding: str) -> Iterator[tuple[str, str | None]]:
    """Yield chunks of text, each with a message for the error that ends it, or None.

    An empty chunk marks the end of the stream. A byte order mark overrides `encoding`.
    """
    data = _first_block(stream)
    encoding = next((name for marks, name in _BOMS if data.startswith(marks)), encoding)
    decoder = codecs.getincrementaldecoder(encoding)()
    name = codecs.lookup(encoding).name
    doubted = not name.startswith("utf")  # check the first non-ASCII block for UTF-8
    while True:
        text, fault = _decode_block(decoder, data, encoding)
        if doubted and not data.isascii():
            doubted = False
            if _is_surely_utf8(data):
                text = re.split("[^\0-\x7f]", text, maxsplit=1)[0]
                fault = (
                    f"this is UTF-8, which --encoding {encoding} would garble. "
                    "Save the other files as UTF-8 too, and drop the flag."
                )
        control = _CP1252_ONLY.search(text) if name == "iso8859-1" else None
        if control:
            text = text[: control.start()]
            fault = "this is not Latin-1. Try --encoding cp1252."
        if "\0" in text:
            text = text[: text.index("\0")]
            fault = _NUL
        if text or fault or not data:
            yield text, fault
        if not data:
            return
        data = stream.read1(BLOCK)


def _first_block(stream: io.BufferedIOBase) -> bytes:
    """Read enough to see a whole byte order mark, which a pipe may deliver in parts."""
    data = stream.read1(BLOCK)
    while 0 < len(data) < _LONGEST_BOM and data[0] in _BOM_STARTS:
        more = stream.read1(BLOCK)
        if not more:
            break
        data += more
    return data


def _is_surely_utf8(data: bytes) -> bool:
    """Return whether `data` is valid UTF-8 with at least three non-ASCII characters.

    Another encoding can pass for UTF-8 by chance, but hardly ever for three characters.
    """
    with suppress(UnicodeError):
        text = codecs.getincrementaldecoder("utf-8")().decode(data)
        return len(text) - len(text.encode("ascii", "ignore")) >= 3
    return False


def _decode_block(
    decoder: codecs.IncrementalDecoder, data: bytes, encoding: str
) -> tuple[str, str | None]:
    """Decode `data` up to its first invalid byte, and return the text and any error message."""
    state = decoder.getstate()
    try:
        return decoder.decode(data, final=not data), None
    except UnicodeError:
        decoder.setstate(state)
    good = []  # decode again byte by byte, to find the line of the error
    with suppress(UnicodeError):
        for index in range(len(data)):
            good.append(decoder.decode(data[index : index + 1]))
    return "".join(good), (
        f"these bytes are not {encoding} text. Save the file as UTF-8 or, if it holds "
        "sentences, name its encoding, as in --encoding cp1252."
    )
