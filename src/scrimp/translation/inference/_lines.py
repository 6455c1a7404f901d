"""Translating lines of text, one bounded window of tokens at a time."""

import logging
import math
from collections.abc import Iterator, Sequence
from typing import Generic, TypeVar

from scrimp.search._settings import GREEDY, SearchSettings
from scrimp.text._reading import clean, windows
from scrimp.text._sources import Direction
from scrimp.text._tokenizer import Ids, sentence
from scrimp.translation.backends._protocols import Backend
from scrimp.translation.inference._hypotheses import Hypothesis, Joined

_log = logging.getLogger("scrimp")
_Backend = TypeVar("_Backend", bound=Backend)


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
    ) -> list[Sequence[Hypothesis]]:
        """Return each line's best translations. With `first_line`, warn of lines that are split."""
        found = [Joined() for _ in lines]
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
                found[parts[place][0]].add(texts)
        return [each.finished() for each in found]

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
