"""A line's translations, and joining them from those of its parts in bounded memory."""

import os
import weakref
from collections.abc import Sequence
from tempfile import TemporaryFile
from typing import IO, Any, NamedTuple

from scrimp.memory._sizes import KIB

_HELD_BYTES = 256 * KIB


class Hypothesis(NamedTuple):
    """One translation of a line, as a named tuple. `Translator.n_best` returns these.

    Attributes:
        text: The translation.
        score: The log-probability divided by the length in tokens to the power `length_penalty`.
            Higher is better. A line translated in parts gets the mean of its parts' scores, and a
            blank line gets 0.
    """

    text: str
    score: float


class Joined(Sequence[Hypothesis]):
    """The best translations of a line's parts joined, then the second best, and so on.

    A part that has fewer translations repeats its last. Long n-best lists wait in a temporary file,
    so that no line needs more memory than its one best translation does.
    """

    def __init__(self) -> None:
        self._texts = [bytearray()]  # by rank, as the scores are
        self._scores = [0.0]
        self._parts = 0
        self._ending = ""
        self._file: IO[bytes] | None = None
        self._written: list[list[tuple[int, int]]] = [[]]  # each chunk's offset and size, by rank

    def add(self, found: Sequence[Hypothesis], gap: str | None = None) -> None:
        """Add a part after `gap`, which is by default a space between texts that are not empty."""
        while len(self._texts) < len(found):
            self._texts.append(self._texts[-1].copy())
            self._written.append(self._written[-1].copy())
            self._scores.append(self._scores[-1])
        for rank, text in enumerate(self._texts):
            each = found[min(rank, len(found) - 1)]
            before = gap
            if before is None:
                has_text = bool(text or self._written[rank])
                before = " " if has_text and each.text else ""
            text += (before + each.text).encode()
            self._scores[rank] += each.score
            if len(self._texts) > 1 and len(text) * len(self._texts) > _HELD_BYTES:
                self._write(rank)
        self._parts += 1

    def finished(self, ending: str = "") -> Sequence[Hypothesis]:
        self._ending = ending
        return self if self._file else [self[rank] for rank in range(len(self))]

    def __len__(self) -> int:
        return len(self._texts)

    def __getitem__(self, rank: Any) -> Any:
        text = bytearray()
        for offset, size in self._written[rank]:
            assert self._file is not None
            self._file.seek(offset)
            text += self._file.read(size)
        text += self._texts[rank]
        return Hypothesis(text.decode() + self._ending, self._scores[rank] / max(1, self._parts))

    def _write(self, rank: int) -> None:
        if self._file is None:
            self._file = TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        offset = self._file.seek(0, os.SEEK_END)
        text = self._texts[rank]
        self._written[rank].append((offset, self._file.write(text)))
        text.clear()
