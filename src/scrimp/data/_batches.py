"""The choice of sentence pairs for each update, as a function of the seed and the update number."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from scrimp.data._corpus import Batch, Corpus
from scrimp.utils._keys import Stream, keyed_bits, keyed_order

# The size of a pool decides the batches, so changing these changes how saved runs continue.
_SMALLEST_POOL = 2**15  # pairs
_POOL_PAIRS_PER_UNIT = {"tokens": 2, "sentences": 32}

_SHORTEST_SENTENCE = 2  # one token, and the end token
_POOL_BYTES_PER_PAIR = 64  # its number, its record and the keys that sort it
_BATCH_BYTES_PER_PAIR = 1024  # its ids, and the arrays that hold them


@dataclass(frozen=True)
class BatchSize:
    """The size of a batch, in target tokens or in sentences."""

    count: int
    unit: Literal["tokens", "sentences"]  # target tokens, including end tokens

    @property
    def pool_pairs(self) -> int:
        """The number of pairs that are sorted by length together: enough for dozens of batches."""
        return max(_SMALLEST_POOL, self.count * _POOL_PAIRS_PER_UNIT[self.unit])

    @property
    def most_sentences(self) -> int:
        if self.unit == "sentences":
            return self.count
        return max(1, self.count // _SHORTEST_SENTENCE)

    def most_targets(self, longest: int) -> int:
        """Return the most target tokens in a batch, if no sentence has more than `longest`."""
        if self.unit == "sentences":
            return self.count * longest
        return max(self.count, longest)

    def host_bytes(self, pairs: int | None) -> int:
        """Return the host bytes of one sorted pool and one batch, for a corpus of `pairs`."""
        most = pairs or self.pool_pairs
        pool = _POOL_BYTES_PER_PAIR * min(self.pool_pairs, most)
        batch = _BATCH_BYTES_PER_PAIR * min(self.most_sentences, most)
        return pool + batch

    def splits(self, lengths: NDArray[np.integer]) -> list[int]:
        """Return the batch boundaries for consecutive pairs with these target `lengths`."""
        if self.unit == "sentences":
            return [*range(0, len(lengths), self.count), len(lengths)]
        before = np.concatenate([[0], np.cumsum(lengths)])
        splits = [0]
        while splits[-1] < len(lengths):
            start = splits[-1]
            end = int(np.searchsorted(before, before[start] + self.count, side="right")) - 1
            splits.append(max(end, start + 1))
        return splits


class Batches:
    """Batches of pairs of similar length, from a corpus of any size, in constant memory.

    With P pools, pair i belongs to pool i mod P, so every pool spans the whole corpus. A pool is
    sorted by length and split into batches. Each epoch shuffles the pools, the pairs of equal
    length, and the batches within a pool. Shuffling does not change how many batches a pool has,
    so any update's batch can be found without generating the earlier batches.
    """

    def __init__(self, corpus: Corpus, size: BatchSize, seed: int) -> None:
        self._corpus = corpus
        self._size = size
        self._seed = seed
        self._pools = -(-corpus.counts.pairs // size.pool_pairs)
        self._batches_in_pool = np.array([len(self._split(0, pool)) for pool in range(self._pools)])
        self.per_epoch = int(self._batches_in_pool.sum())
        self._open: tuple[int, int] | None = None
        self._open_batches: list[NDArray[np.int64]] = []

    def for_update(self, step: int) -> Batch:
        """Return the batch of update `step`, counted from 1."""
        epoch, place = divmod(step - 1, self.per_epoch)
        pools = keyed_order(self._pools, self._seed, epoch, Stream.POOL_ORDER)
        ends = np.cumsum(self._batches_in_pool[pools])
        turn = int(np.searchsorted(ends, place, side="right"))
        pool = int(pools[turn])
        if self._open != (epoch, pool):
            self._open_batches = self._split(epoch, pool)
            self._open = epoch, pool
        from_the_end = place - ends[turn]  # a negative index
        return self._corpus.batch(self._open_batches[from_the_end])

    def _split(self, epoch: int, pool: int) -> list[NDArray[np.int64]]:
        """Return the pair numbers of each batch in `pool`, in the shuffled order of `epoch`."""
        numbers = np.arange(pool, self._corpus.counts.pairs, self._pools)
        records = self._corpus.records(numbers)
        ties = keyed_bits(self._seed, epoch, Stream.LENGTH_TIES, numbers)
        order = np.lexsort((ties, records["source"], records["target"]))
        numbers = numbers[order]
        spans = list(pairwise(self._size.splits(records["target"][order])))
        shuffled = keyed_order(len(spans), self._seed, epoch, Stream.BATCH_ORDER, pool)
        return [numbers[slice(*spans[index])] for index in shuffled]
