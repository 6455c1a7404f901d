"""Sequences of token ids of which only some are learned, and a file that holds any number."""

import os
import weakref
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from scrimp.utils._files import writing_to

_OFFSET_BYTES = 8


class Labelled(NamedTuple):
    """`trained` says which of the `ids` the loss counts. Nothing predicts the first."""

    ids: NDArray[np.int32]
    trained: NDArray[np.bool_]

    @staticmethod
    def of(ids: Sequence[int], trained: Sequence[bool]) -> "Labelled":
        return Labelled(np.array(ids, np.int32), np.array([False, *trained[1:]]))

    @property
    def answer_tokens(self) -> int:
        return int(self.trained.sum())

    def runs(self) -> list[tuple[list[int], bool]]:
        """Return the ids in stretches that are all trained, or all not."""
        starts = np.flatnonzero(np.diff(self.trained)) + 1
        parts = zip(np.split(self.ids, starts), np.split(self.trained, starts), strict=True)
        return [(ids.tolist(), bool(trained[0])) for ids, trained in parts]

    def first_answer(self) -> tuple[list[int], list[int]]:
        """Return the ids before the first trained stretch, and that stretch."""
        (prompt, _), (answer, _), *_ = self.runs()
        return prompt, answer


def to_bytes(sequences: Iterable[Labelled]) -> bytes:
    """Write each sequence as its length and its ids. A trained id has its bits flipped."""
    parts = []
    for ids, trained in sequences:
        parts.append(np.array([len(ids)], "<i4").tobytes())
        parts.append(np.where(trained, ~ids, ids).astype("<i4").tobytes())
    return b"".join(parts)


def from_bytes(data: bytes) -> list[Labelled]:
    numbers = np.frombuffer(data, "<i4")
    sequences = []
    at = 0
    while at < len(numbers):
        end = at + 1 + max(0, int(numbers[at]))
        stored = numbers[at + 1 : end]
        trained = stored < 0
        sequences.append(Labelled(np.where(trained, ~stored, stored).astype(np.int32), trained))
        at = end
    return sequences


class LabelledFile:
    """Examples, each of one or more sequences, in files with no name that end with the process.

    They are read and never mapped, since mapped pages count as resident.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        with writing_to(folder):
            self._data = TemporaryFile(dir=folder)  # noqa: SIM115
            self._ends = TemporaryFile(dir=folder)  # noqa: SIM115
        for file in self._data, self._ends:
            weakref.finalize(self, file.close)
        self._ends.write(bytes(_OFFSET_BYTES))
        self._count = 0
        self._size = 0
        self.checksum = 0

    def __len__(self) -> int:
        return self._count

    def append(self, sequences: Iterable[Labelled]) -> None:
        data = to_bytes(sequences)
        self._size += len(data)
        self._count += 1
        self.checksum = zlib.crc32(data, self.checksum)
        with writing_to(self._folder):
            self._data.write(data)
            self._ends.write(self._size.to_bytes(_OFFSET_BYTES))

    def finish(self) -> None:
        with writing_to(self._folder):
            self._data.flush()
            self._ends.flush()

    def read(self, index: int) -> bytes:
        """Return an example as `to_bytes` wrote it."""
        bounds = os.pread(self._ends.fileno(), 2 * _OFFSET_BYTES, index * _OFFSET_BYTES)
        start = int.from_bytes(bounds[:_OFFSET_BYTES])
        end = int.from_bytes(bounds[_OFFSET_BYTES:])
        return os.pread(self._data.fileno(), end - start, start)
