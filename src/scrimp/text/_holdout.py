"""Setting pairs of a corpus aside for validation, by a hash of their text."""

import hashlib
import heapq
import sys
from collections.abc import Iterable, Iterator
from functools import cached_property

from scrimp.errors import InputError

Pair = tuple[str, str]
_PAIR_BYTES = 300  # besides its two strings


class Holdout:
    """The `count` different pairs of `text` that have the smallest hashes.

    The choice does not depend on the order of the lines, on the seed or on which side is the
    source. A pair that occurs again is left out of training every time.
    """

    def __init__(self, text: Iterable[Pair], count: int) -> None:
        self._text, self._count = text, count

    def __iter__(self) -> Iterator[Pair]:
        return iter(self._chosen.values())

    def __contains__(self, pair: Pair) -> bool:
        return _hash(pair) in self._chosen

    def held_bytes(self) -> int:
        return sum(_PAIR_BYTES + sum(map(sys.getsizeof, pair)) for pair in self)

    @cached_property
    def _chosen(self) -> dict[int, Pair]:
        pairs: dict[int, Pair] = {}
        negated: list[int] = []  # a heap, with the largest hash first
        is_short = True
        for pair in filter(all, self._text):
            if (key := _hash(pair)) not in pairs:
                pairs[key] = pair
                heapq.heappush(negated, -key)
                if len(pairs) > self._count:
                    is_short = False
                    del pairs[-heapq.heappop(negated)]
        if is_short:
            raise InputError(
                f"--holdout {self._count} leaves nothing to train on, as there are only "
                f"{len(pairs)} different pairs. Give a smaller number."
            )
        return dict(sorted(pairs.items()))


def different_pairs(text: Iterable[Pair], most: int) -> int:
    """Count the different pairs that have no blank side, and stop at `most`."""
    seen = set()
    for pair in filter(all, text):
        seen.add(_hash(pair))
        if len(seen) == most:
            break
    return len(seen)


def _hash(pair: Pair) -> int:
    return int.from_bytes(hashlib.blake2b("\n".join(sorted(pair)).encode(), digest_size=8).digest())
