"""Pretrained word vectors in fastText's `.vec` text format.

An optional first line holds "count width". Every other line holds a token and its numbers.
"""

import re
import unicodedata
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from scrimp.errors import InputError
from scrimp.text._reading import fault, read_lines
from scrimp.text._tokenizer import WORD_START
from scrimp.text._vocabulary import Vocabulary

_FASTTEXT_MAGIC = (793712314).to_bytes(4, "little")
_HEADER = re.compile(r"([0-9]{1,12})[ \t]+([0-9]{1,12})")
_CONTINUATION = "@@"  # fastBPE's mark on a subword that does not end its word
_LARGEST_NUMBER = 1e18  # its square still fits in float32


@dataclass(frozen=True)
class VectorFile:
    """A `.vec` file whose vectors must each have `width` numbers."""

    path: Path
    width: int
    encoding: str

    def fingerprint(self) -> str:
        """Check the shape of the whole file, and return its vector count and checksum."""
        count = 0
        crc = 0
        for _, token, numbers in self._rows():
            count += 1
            crc = zlib.crc32(f"{token} {numbers}".encode(), crc)
        return f"{count}:{crc:08x}"

    def matches(self, vocabulary: Vocabulary) -> Iterator[tuple[int, NDArray[np.float32]]]:
        """Yield (token id, vector) for each subword of `vocabulary` that the file has.

        An id is yielded again only if a later token of the file matches it better.
        """
        best = np.zeros(len(vocabulary), np.int8)
        for line, token, numbers in self._rows():
            for spelling, fit in _spellings(unicodedata.normalize("NFC", token)):
                index = vocabulary.find(spelling)
                if index is not None and fit > best[index]:
                    best[index] = fit
                    yield index, self._parsed(line, numbers)

    def _rows(self) -> Iterator[tuple[int, str, str]]:
        """Yield (line number, token, unparsed numbers) for each vector, checking the shape."""
        self._refuse_binary()
        count = 0
        stated = None  # the count in the header
        for line, text in enumerate(read_lines(self.path, self.encoding), start=1):
            text = text.replace("\t", " ").rstrip(" ")
            if not text:
                continue
            is_first = not count and stated is None
            header = _HEADER.fullmatch(text.strip()) if is_first else None
            if header:
                stated, width = map(int, header.groups())
                self._check_width(line, width, is_first=True)
                continue
            token, _, numbers = text.partition(" ")
            gaps = f" {numbers}".count(" ")  # much quicker than splitting every line
            if gaps != self.width or "  " in text or not numbers:
                self._check_width(line, len(numbers.split()), is_first=is_first)
            count += 1
            yield line, token, numbers
        if count < (stated or 1):
            raise InputError(
                f"{self.path}: expected {stated or 'some'} vectors, but found {count}. "
                "Copy the file again or, if you cut it short, remove its first line."
            )

    def _check_width(self, line: int, found: int, *, is_first: bool) -> None:
        if found != self.width:
            way_out = "Fix the line"
            if is_first:
                way_out = f"Pass --dim {found}, or use other vectors"
            expected = f"expected vectors of {self.width} numbers (--dim)"
            raise fault(self.path, line, f"{expected}, but found {found}. {way_out}.")

    def _parsed(self, line: int, numbers: str) -> NDArray[np.float32]:
        """Parse one vector, and refuse values that are not finite or are huge."""
        words = numbers.split()
        self._check_width(line, len(words), is_first=False)
        try:
            vector = np.array(words, np.float64)
        except ValueError as error:
            found = str(error).rpartition(": ")[2][:40]
        else:
            usable = np.abs(vector) < _LARGEST_NUMBER
            if usable.all():
                return vector.astype(np.float32)
            found = words[int(usable.argmin())][:40]
        raise fault(self.path, line, f"expected a finite number, but found {found}. Fix the line.")

    def _refuse_binary(self) -> None:
        if self.path.is_file():
            with self.path.open("rb") as file:
                if file.read(4) == _FASTTEXT_MAGIC:
                    raise InputError(
                        f"{self.path}, line 1: expected vectors as text, but found fastText's "
                        "binary .bin model. Give the .vec file that fastText writes beside it."
                    )


def _spellings(token: str) -> list[tuple[str, int]]:
    """Return the subwords that a file's token may stand for, each scored (higher fits better)."""
    if token.startswith(WORD_START):
        return [(token, 4)]
    if token.endswith(_CONTINUATION) and token != _CONTINUATION:
        stem = token.removesuffix(_CONTINUATION)
        return [(stem, 2), (WORD_START + stem, 2)]
    # The token may be SentencePiece's word-internal subword, fastBPE's word ending, or a word.
    return [(token, 3), (WORD_START + token, 3), (WORD_START + token.capitalize(), 1)]
