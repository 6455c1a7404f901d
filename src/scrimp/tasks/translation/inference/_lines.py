"""Translating lines of text, one bounded window of tokens at a time."""

import logging
import math
from collections.abc import Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

from scrimp.backends._protocols import Backend
from scrimp.search._settings import GREEDY, SearchSettings
from scrimp.tasks.translation.inference._hypotheses import Hypothesis, Joined
from scrimp.text._reading import clean, windows
from scrimp.text._sources import Direction
from scrimp.text._tokenizer import Ids, sentence

_log = logging.getLogger("scrimp")
_Backend = TypeVar("_Backend", bound=Backend)
_FORCED_STEPS = 2  # of a search's limit, that a language's code and the end token may take


class Searched(NamedTuple):
    hypotheses: Sequence[Hypothesis]
    is_cut: bool  # whether the best has reached the limit of its length
    has_unknown: bool  # whether it has the unknown token, which its text leaves out


class LineTranslator(Generic[_Backend]):
    """Encodes lines, searches with a backend and decodes the results.

    `length_ratio` is the number of target tokens per source token in the training text.
    """

    def __init__(self, backend: _Backend, length_ratio: float) -> None:
        self.backend = backend
        self.limits = backend.limits
        self.length_ratio = length_ratio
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
        return [each.hypotheses for each in self.inspected(lines, direction, search, first_line)]

    def inspected(
        self,
        lines: list[str],
        direction: Direction,
        search: SearchSettings,
        first_line: int | None = None,
    ) -> list[Searched]:
        """Search as `search` does, and also tell what only the best translation's tokens show."""
        found = [Joined() for _ in lines]
        cut: set[int] = set()
        unknown: set[int] = set()
        side = self.backend.tokenizer.side(direction[1], target=True)
        encoded = self._parts(lines, direction[0], first_line)
        # A very long line fills several windows, so that its tokens are never all held at once.
        weight = 3 * search.n_best
        for parts in windows(encoded, lambda part: weight * len(part[1])):
            order = sorted(range(len(parts)), key=lambda place: len(parts[place][1]))
            sources = [parts[place][1] for place in order]
            steps = [self._most_steps(len(source)) for source in sources]
            results = self.backend.search(sources, direction, steps, search, self._banned)
            for place, limit, scored in sorted(zip(order, steps, results, strict=True)):
                line = parts[place][0]
                found[line].add([Hypothesis(side.decode(ids), score) for score, ids in scored])
                _, best = scored[0]
                if len(best) >= limit - _FORCED_STEPS:
                    cut.add(line)
                if side.unknown in best:
                    unknown.add(line)
        return [Searched(each.finished(), n in cut, n in unknown) for n, each in enumerate(found)]

    def warn_of_parts(self, line: int) -> None:
        _log.warning(
            f"Input line {line} has more than {self.limits.searched - 1} tokens, "
            "so it is translated in parts, which are then joined."
        )

    def _parts(
        self, lines: list[str], language: str, first: int | None
    ) -> Iterator[tuple[int, Ids]]:
        """Yield (line index, token ids) for each line, or for each part of a long line."""
        limit = self.limits.searched - 1
        side = self.backend.tokenizer.side(language, target=False)
        for index, line in enumerate(lines):
            for place, part in enumerate(side.encode_parts(clean(line), limit)):
                if place == 1 and first is not None:
                    self.warn_of_parts(first + index)
                yield index, sentence(side, part)

    def _most_steps(self, source_length: int) -> int:
        expected = max(1.0, self.length_ratio) * source_length
        return min(math.ceil(2 * expected) + 10, self.limits.generated)
