"""Finding which words of a translation depend on which part of its source."""

import operator
from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise, takewhile

import numpy as np

from scrimp.backends._protocols import Inference
from scrimp.text._sources import Direction
from scrimp.text._tokenizer import Ids, sentence
from scrimp.text.documents._patterns import WORDS
from scrimp.text.documents._placing import Scores, Template

_TOKENS_AT_ONCE = 2**15
_OVERHEAD_TOKENS = 32  # stand for the Python objects of one pair, however short it is
_MOST_PARTS = 48  # each costs a pass over the whole sentence


def word_losses(
    backend: Inference, jobs: Sequence[tuple[Template, str]], direction: Direction
) -> list[Scores | None]:
    """Return how much less likely each word of a translation is without each part of its source.

    A result is None if nothing has to be aligned, or if the sentence is too long or has too
    many parts.
    """
    source_side = backend.tokenizer.side(direction[0], target=False)
    target_side = backend.tokenizer.side(direction[1], target=True)
    limits = backend.limits
    found: list[Scores | None] = [None] * len(jobs)
    waiting: list[tuple[int, list[Ids], list[int]]] = []

    def score_waiting() -> None:
        waiting.sort(key=lambda job: len(job[2]))
        sources = [source for _, own, _ in waiting for source in own]
        targets = [target for _, own, target in waiting for _ in own]
        scores = iter(backend.token_scores(sources, targets, direction))
        for index, own, target in waiting:
            whole, *parts = (next(scores) for _ in own)
            ends = [word.end() for word in WORDS.finditer(jobs[index][1])]
            losses = np.zeros((len(ends), len(parts)))
            decoded = (target_side.decode(target[: count + 1]) for count in range(len(target)))
            # A token that is only a space belongs to the word that it begins.
            lengths = [0, *map(len, decoded)]
            places = [bisect_left(ends, max(a + 1, b)) for a, b in pairwise(lengths)]
            np.add.at(losses, np.minimum(places, len(ends) - 1), (whole - np.array(parts)).T)
            found[index] = losses.T
        waiting.clear()

    held = 0
    for index, (template, translation) in enumerate(jobs):
        if not template.needs_alignment or template.parts > _MOST_PARTS or not translation.strip():
            continue
        (whole,) = source_side.encode_all([template.text], None)
        (target,) = target_side.encode_all([translation], None)
        if len(whole) >= limits.searched or not 0 < len(target) < limits.generated:
            continue
        shorter = source_side.encode_all(template.hidden(), limits.searched - 1)
        parts = [_blanked(whole, ids, source_side.blank) for ids in shorter]
        waiting.append((index, [sentence(source_side, ids) for ids in (whole, *parts)], target))
        held += len(parts) * (len(whole) + len(target) + _OVERHEAD_TOKENS)
        if held > _TOKENS_AT_ONCE:
            score_waiting()
            held = 0
    if waiting:
        score_waiting()
    return found


def _blanked(whole: list[int], shorter: list[int], blank: int) -> list[int]:
    """Put blanks where `shorter` lacks tokens, so that the later ones keep their places."""

    def alike(first: list[int], second: list[int]) -> int:
        return len(list(takewhile(bool, map(operator.eq, first, second))))

    head = alike(whole, shorter)
    tail = alike(whole[head:][::-1], shorter[head:][::-1])
    return whole[:head] + [blank] * (len(whole) - head - tail) + whole[len(whole) - tail :]
