"""Warnings about pairs that would make a model worse, or its score misleading."""

import logging
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice

from scrimp.text._holdout import Pair
from scrimp.text._sources import Direction

_log = logging.getLogger("scrimp")
_SAMPLE_CHARS = 50_000
_MOST_JUDGED = 1000
_SWAPPED_SHARE = 0.6  # chance gives a quarter if both sides are in one language
# Letters past a to z count singly, as some scripts have no spaces.
_WORD = re.compile(r"[a-z]+|[^\W\da-z]")


def audited(
    examples: Iterable[tuple[str, ...]], direction: Direction, validation: Iterable[Pair]
) -> Iterator[tuple[str, ...]]:
    """Yield a direction's training pairs, and then warn of what is doubtful in them."""
    has_validation = any(map(all, validation))
    words = Counter[str](), Counter[str]()
    total = identical = sampled = 0
    for pair in examples:
        total += 1
        identical += pair[0] == pair[1] != ""
        if has_validation and sampled < _SAMPLE_CHARS:
            sampled += sum(map(len, pair)) + 1
            for counts, side in zip(words, pair, strict=True):
                counts.update(_words(side))
        yield pair

    name = "-".join(direction)
    if identical:
        _log.warning(
            f"{identical:,} of the {total:,} {name} training pairs have identical sides, which "
            "teaches the model to copy. Remove those that were left untranslated."
        )
    judged = [_is_swapped(pair, words) for pair in islice(filter(all, validation), _MOST_JUDGED)]
    if sum(judged) > max(1, _SWAPPED_SHARE * len(judged)):
        _log.warning(
            f"The sides of --train and --valid seem swapped: in {sum(judged):,} of {len(judged):,} "
            f"{name} validation pairs, the source is like the training targets and the target like "
            "the sources. Give the source first in both."
        )


def _is_swapped(pair: Pair, words: tuple[Counter[str], Counter[str]]) -> bool:
    def likeness_to_sources(text: str) -> float:
        return sum(math.log((words[0][w] + 1) / (words[1][w] + 1)) for w in _words(text))

    return likeness_to_sources(pair[0]) < 0 < likeness_to_sources(pair[1])


def _words(text: str) -> list[str]:
    return _WORD.findall(text[:1000].lower())
