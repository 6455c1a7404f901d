"""Token ids on disk. They are read, never mapped, since mapped pages count as resident."""

import json
import struct
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from itertools import chain, pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from scrimp.text._reading import windows
from scrimp.text._tokenizer import Ids, Tokenizer
from scrimp.utils._files import file_crc32, replacing, write_whole

# For each pair: where its ids start, and the lengths of its sides with their end tokens.
# A line with no translation has a source of length 0, and is read back as its own source.
_RECORD = struct.Struct("<qii")
_RECORD_DTYPE = np.dtype([("start", "<i8"), ("source", "<i4"), ("target", "<i4")])
_ID_BYTES = 4  # int32
_IDS = ".ids"
_INDEX = ".index"
_MANIFEST = ".json"
_BLOCK_TOKENS = 2**14
_BLOCK_CHARS = 2**16
# The index is read a stretch of records at a time, if enough of each are wanted on average.
_STRETCH = 2**13
_WORTH_ONE_READ = 32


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
    held_out: int = 0  # pairs left out for validation's sake
    overlapping: int = 0  # pairs kept although validation translates one of their sides
    source_tokens: int = 0
    target_tokens: int = 0

    def add(self, lengths: list[int]) -> bytes:
        """Count a pair that is kept, and return its record."""
        source = lengths[0] if len(lengths) == 2 else 0
        target = lengths[-1]
        record = _RECORD.pack(self.source_tokens + self.target_tokens, source, target)
        self.pairs += 1
        self.source_tokens += source
        self.target_tokens += target
        return record


class Corpus:
    """Encoded sentences in three files, named `stem` plus `.ids`, `.index` and `.json`."""

    def __init__(self, stem: Path, counts: Counts) -> None:
        self._ids = stem.with_suffix(_IDS)
        self._index = stem.with_suffix(_INDEX)
        self.counts = counts

    @staticmethod
    def load(stem: Path, origin: str) -> "Corpus | None":
        """Return the corpus at `stem`, if it is undamaged and was built from `origin`."""
        try:
            manifest = json.loads(stem.with_suffix(_MANIFEST).read_bytes())
            corpus = Corpus(stem, Counts(**manifest["counts"]))
            return corpus if manifest == corpus._manifest(origin) else None
        except (OSError, ValueError, KeyError, TypeError):
            return None

    @staticmethod
    def build(
        stem: Path,
        origin: str,
        examples: Iterable[Sequence[str]],
        tokenizers: Sequence[Tokenizer],
        max_len: int,
        counts: Counts | None = None,
    ) -> "Corpus":
        """Encode `examples`, which have one side for each tokenizer: a pair, or a target alone.

        A caller that filters `examples` passes the `counts` in which it notes what it found.
        """
        counts = counts or Counts()
        corpus = Corpus(stem, counts)
        with replacing(corpus._ids) as ids, replacing(corpus._index) as index:
            for sides in _encoded(examples, tokenizers, max_len + 1):
                tokens: list[int] = []
                for example in zip(*sides, strict=True):
                    if not all(example):
                        counts.blank += 1
                    elif max(map(len, example)) > max_len:
                        counts.too_long += 1
                    else:
                        pairs = zip(tokenizers, example, strict=True)
                        sentences = [each.add_special_tokens(side) for each, side in pairs]
                        index.write(counts.add(list(map(len, sentences))))
                        tokens += chain.from_iterable(sentences)
                ids.write(np.array(tokens, np.int32).data)
        write_whole(stem.with_suffix(_MANIFEST), json.dumps(corpus._manifest(origin)).encode())
        return corpus

    def records(self, numbers: NDArray[np.int64]) -> NDArray[np.void]:
        """Return the `start`, `source` length and `target` length of each of these pairs."""
        raw = bytearray()
        with self._index.open("rb", buffering=0) as index:
            stretches = np.flatnonzero(np.diff(numbers // _STRETCH)) + 1
            if len(numbers) < _WORTH_ONE_READ * (len(stretches) + 1):
                for number in numbers.tolist():
                    index.seek(number * _RECORD.size)
                    raw += index.read(_RECORD.size)
            else:  # one read for all that lie in the same stretch of the file
                for start, stop in pairwise([0, *stretches.tolist(), len(numbers)]):
                    first = int(numbers[start:stop].min())
                    wanted = numbers[start:stop] - first
                    index.seek(first * _RECORD.size)
                    read = index.read((int(wanted.max()) + 1) * _RECORD.size)
                    raw += np.frombuffer(read, _RECORD_DTYPE)[wanted].tobytes()
        return np.frombuffer(raw, _RECORD_DTYPE)

    def batch(self, numbers: NDArray[np.int64]) -> Batch:
        batch = Batch(numbers, [], [])
        with self._ids.open("rb", buffering=0) as file:
            for start, source, target in self.records(numbers).tolist():
                file.seek(_ID_BYTES * start)
                ids = np.frombuffer(file.read(_ID_BYTES * (source + target)), np.int32)
                batch.sources.append(ids[: source or target])
                batch.targets.append(ids[source:])
        return batch

    def sample(self, tokens: int) -> Iterator[list[Ids]]:
        """Yield blocks of evenly spaced target sentences, about `tokens` tokens in all."""
        counts = self.counts
        stride = -(-counts.target_tokens // tokens)
        numbers = range(0, counts.pairs, stride)
        step = max(1, _BLOCK_TOKENS * counts.pairs // counts.target_tokens)
        for start in range(0, len(numbers), step):
            yield self.batch(np.array(numbers[start : start + step])).targets

    def occurrences(self, tokens: Sequence[int]) -> int:
        with self._ids.open("rb") as file:
            blocks = iter(lambda: file.read(_ID_BYTES * _BLOCK_TOKENS), b"")
            return sum(
                int(np.isin(np.frombuffer(block, np.int32), tokens).sum()) for block in blocks
            )

    def _manifest(self, origin: str) -> dict[str, object]:
        checksums = [file_crc32(path) for path in (self._ids, self._index)]
        return {"origin": origin, "counts": asdict(self.counts), "crc32": checksums}


def _encoded(
    examples: Iterable[Sequence[str]], tokenizers: Sequence[Tokenizer], limit: int
) -> Iterator[list[list[list[int]]]]:
    """Yield the ids of each side, a block at a time.

    The tokenizers' own threads encode one block while this thread reads the next.
    """

    def encode(block: list[Sequence[str]]) -> list[list[list[int]]]:
        columns = zip(tokenizers, zip(*block, strict=True), strict=True)
        return [each.encode_all(lines, limit) for each, lines in columns]

    with ThreadPoolExecutor(1, "scrimp-encoding") as pool:
        earlier = None
        for block in windows(examples, lambda example: sum(map(len, example)), _BLOCK_CHARS):
            later = pool.submit(encode, block)
            if earlier:
                yield earlier.result()
            earlier = later
        if earlier:
            yield earlier.result()
