"""Token ids on disk. They are read, never mapped, since mapped pages count as resident."""

import json
import os
import struct
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from scrimp._files import file_crc32, replacing, write_whole
from scrimp.text._vocabulary import Ids, Vocabulary

# For each pair: where its ids start, and the lengths of its sides with their end tokens.
_RECORD = struct.Struct("<qii")
_RECORD_DTYPE = np.dtype([("start", "<i8"), ("source", "<i4"), ("target", "<i4")])
_IDS, _INDEX, _MANIFEST = "train.ids", "train.index", "train.json"


@dataclass(frozen=True)
class Batch:
    """Sentence pairs, each side with its end token."""

    numbers: NDArray[np.int64]  # each pair's place in the corpus, which keys its dropout
    sources: list[Ids]
    targets: list[Ids]

    def __getitem__(self, span: slice) -> "Batch":
        return Batch(self.numbers[span], self.sources[span], self.targets[span])

    def lengths(self) -> tuple[list[int], list[int]]:
        return list(map(len, self.sources)), list(map(len, self.targets))

    @property
    def target_tokens(self) -> int:
        return sum(map(len, self.targets))

    def to_bytes(self) -> bytes:
        head = np.concatenate([[len(self.numbers)], self.numbers, *self.lengths()], dtype=np.int64)
        return head.tobytes() + b"".join(ids.tobytes() for ids in self.sources + self.targets)

    @staticmethod
    def from_bytes(data: bytes) -> "Batch":
        count = int(np.frombuffer(data, np.int64, 1)[0])
        head = np.frombuffer(data, np.int64, 1 + 3 * count)
        ids = np.frombuffer(data, np.int32, offset=head.nbytes)
        bounds = pairwise([0, *head[1 + count :].cumsum().tolist()])
        sentences = [ids[start:end] for start, end in bounds]
        return Batch(head[1 : 1 + count], sentences[:count], sentences[count:])


@dataclass
class Counts:
    pairs: int = 0
    blank: int = 0  # pairs left out for a blank side
    too_long: int = 0  # pairs left out for a side above the limit
    source_tokens: int = 0
    target_tokens: int = 0


class Corpus:
    def __init__(self, folder: Path, counts: Counts) -> None:
        self._folder = folder
        self.counts = counts

    @staticmethod
    def load(folder: Path, origin: str) -> "Corpus | None":
        """The corpus in `folder`, if it is whole and was built from `origin`."""
        try:
            manifest = json.loads((folder / _MANIFEST).read_bytes())
            counts = Counts(**manifest["counts"])
            return Corpus(folder, counts) if manifest == _manifest(folder, origin, counts) else None
        except (OSError, ValueError, KeyError, TypeError):
            return None

    @staticmethod
    def build(
        folder: Path,
        origin: str,
        pairs: Iterable[tuple[str, str]],
        vocabulary: Vocabulary,
        max_len: int,
    ) -> "Corpus":
        counts = Counts()
        with replacing(folder / _IDS) as ids, replacing(folder / _INDEX) as index:
            for pair in pairs:
                source, target = (vocabulary.encode(line, max_len + 1) for line in pair)
                if not source or not target:
                    counts.blank += 1
                elif max(len(source), len(target)) > max_len:
                    counts.too_long += 1
                else:
                    start = counts.source_tokens + counts.target_tokens
                    index.write(_RECORD.pack(start, len(source) + 1, len(target) + 1))
                    ids.write(vocabulary.closed([*source, vocabulary.end, *target]).tobytes())
                    counts.pairs += 1
                    counts.source_tokens += len(source) + 1
                    counts.target_tokens += len(target) + 1
        write_whole(folder / _MANIFEST, json.dumps(_manifest(folder, origin, counts)).encode())
        return Corpus(folder, counts)

    def records(self, numbers: NDArray[np.int64]) -> NDArray[np.void]:
        """The `start`, `source` length and `target` length of each of these pairs."""
        raw = bytearray()
        with (self._folder / _INDEX).open("rb", buffering=0) as index:
            for number in numbers:
                raw += os.pread(index.fileno(), _RECORD.size, number * _RECORD.size)
        return np.frombuffer(raw, _RECORD_DTYPE)

    def batch(self, numbers: NDArray[np.int64]) -> Batch:
        batch = Batch(numbers, [], [])
        with (self._folder / _IDS).open("rb", buffering=0) as file:
            for start, source, target in self.records(numbers).tolist():
                raw = os.pread(file.fileno(), 4 * (source + target), 4 * start)
                ids = np.frombuffer(raw, np.int32)
                batch.sources.append(ids[:source])
                batch.targets.append(ids[source:])
        return batch


def _manifest(folder: Path, origin: str, counts: Counts) -> dict[str, object]:
    checksums = [file_crc32(folder / name) for name in (_IDS, _INDEX)]
    return {"origin": origin, "counts": asdict(counts), "crc32": checksums}
