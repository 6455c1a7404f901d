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
    """One pair for each of the `count` different sources of `text` that have the smallest hashes.

    The choice does not depend on the order of the lines or on the seed. Without `by_source`, as
    under text rules 1 and 2, it is the `count` different pairs that have the smallest hashes.
    """

    def __init__(self, text: Iterable[Pair], count: int, *, by_source: bool = True) -> None:
        self._text = text
        self._count = count
        self._by_source = by_source

    def __iter__(self) -> Iterator[Pair]:
        return iter(self._chosen)

    def __contains__(self, pair: tuple[str, ...]) -> bool:
        """Return whether this is a chosen pair, either way round."""
        return pair in self._chosen or pair[::-1] in self._chosen

    def held_bytes(self) -> int:
        return sum(_PAIR_BYTES + sum(map(sys.getsizeof, pair)) for pair in self)

    @cached_property
    def _chosen(self) -> dict[Pair, None]:
        pairs: dict[int, Pair] = {}
        negated: list[int] = []  # a heap, with the largest hash first
        is_short = True
        for pair in filter(all, self._text):
            key = _key(pair, by_source=self._by_source)
            if key not in pairs:
                pairs[key] = pair
                heapq.heappush(negated, -key)
                if len(pairs) > self._count:
                    is_short = False
                    del pairs[-heapq.heappop(negated)]
            elif self._by_source:  # a hash, unlike the first or the least, favours no translation
                pairs[key] = min(pairs[key], pair, key=_hash)
        if is_short:
            counted = "sources" if self._by_source else "pairs"
            raise InputError(
                f"--holdout {self._count} leaves nothing to train on, as there are only "
                f"{len(pairs)} different {counted}. Give a smaller number."
            )
        return dict.fromkeys(pairs[key] for key in sorted(pairs))


def count_different(text: Iterable[Pair], most: int, *, by_source: bool) -> int:
    """Count the different sources or pairs of those that have no blank side, up to `most`."""
    seen = set()
    for pair in filter(all, text):
        seen.add(_key(pair, by_source=by_source))
        if len(seen) == most:
            break
    return len(seen)


def _key(pair: Pair, *, by_source: bool) -> int:
    return _hash(pair[:1] if by_source else pair)


def _hash(sides: tuple[str, ...]) -> int:
    text = "\n".join(sorted(sides))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())
