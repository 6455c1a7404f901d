"""Translating lines of text, one bounded window of tokens at a time."""

import logging
import math
from collections.abc import Iterator
from statistics import fmean
from typing import Generic, NamedTuple, TypeVar

from scrimp.search._settings import GREEDY, SearchSettings
from scrimp.text._reading import clean, windows
from scrimp.text._sources import Direction
from scrimp.text._tokenizer import Ids, sentence
from scrimp.translation.backends._protocols import Backend

_log = logging.getLogger("scrimp")
_Backend = TypeVar("_Backend", bound=Backend)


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


class LineTranslator(Generic[_Backend]):
    """Encodes lines, searches with a backend and decodes the results.

    `length_ratio` is the number of target tokens per source token in the training text.
    """

    def __init__(self, backend: _Backend, length_ratio: float) -> None:
        self.backend, self.limits, self.length_ratio = backend, backend.limits, length_ratio
        self._banned = backend.tokenizer.banned_ids()

    def greedy(self, lines: list[str], direction: Direction) -> list[str]:
        return [found[0].text for found in self.search(lines, direction, GREEDY)]

    def search(
        self,
        lines: list[str],
        direction: Direction,
        search: SearchSettings,
        first_line: int | None = None,
    ) -> list[list[Hypothesis]]:
        """Return each line's best translations. With `first_line`, warn of lines that are split."""
        found: list[list[list[Hypothesis]]] = [[] for _ in lines]  # by line, then by part
        # A very long line fills several windows, so that its tokens are never all held at once.
        weight = 3 * search.n_best
        decode = self.backend.tokenizer.side(direction[1], target=True).decode
        encoded = self._parts(lines, direction[0], first_line)
        for parts in windows(encoded, lambda part: weight * len(part[1])):
            order = sorted(range(len(parts)), key=lambda place: len(parts[place][1]))
            sources = [parts[place][1] for place in order]
            steps = [self._most_steps(len(source)) for source in sources]
            results = self.backend.search(sources, direction, steps, search, self._banned)
            for place, scored in sorted(zip(order, results, strict=True)):
                texts = [Hypothesis(decode(ids), score) for score, ids in scored]
                found[parts[place][0]].append(texts)
        return [_joined(parts) if parts else [Hypothesis("", 0.0)] for parts in found]

    def warn_of_parts(self, line: int) -> None:
        _log.warning(
            f"Input line {line} has more than {self.limits.searched - 1} tokens, "
            "so it is translated in parts, which are then joined."
        )

    def _parts(
        self, lines: list[str], language: str, first: int | None
    ) -> Iterator[tuple[int, Ids]]:
        """Yield (line index, token ids) for each line, or for each part of a long line."""
        limit, side = self.limits.searched - 1, self.backend.tokenizer.side(language, target=False)
        for index, line in enumerate(lines):
            for place, part in enumerate(side.encode_parts(clean(line), limit)):
                if place == 1 and first is not None:
                    self.warn_of_parts(first + index)
                yield index, sentence(side, part)

    def _most_steps(self, source_length: int) -> int:
        expected = max(1.0, self.length_ratio) * source_length
        return min(math.ceil(2 * expected) + 10, self.limits.generated)


def _joined(parts: list[list[Hypothesis]]) -> list[Hypothesis]:
    """Join the best hypotheses of a line's parts, then the second best, and so on."""
    return [
        Hypothesis(" ".join(h.text for h in rank if h.text), fmean(h.score for h in rank))
        for rank in zip(*parts, strict=False)
    ]
