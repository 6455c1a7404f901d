"""`scrimp score`: translating a test set and comparing it with its references."""

from collections.abc import Sequence
from itertools import chain
from typing import BinaryIO

from scrimp.backends._registry import known_directions, names_its_own_languages
from scrimp.errors import InputError
from scrimp.runs._folder import RunFolder
from scrimp.search._settings import SearchSettings
from scrimp.tasks.translation.inference._faithful import Options
from scrimp.tasks.translation.inference._translator import (
    OnReviews,
    Translator,
    direction_of,
    translate_blocks,
)
from scrimp.text._metrics import Metrics, metric_bytes
from scrimp.text._parallel import ParallelText, listed
from scrimp.text._significance import MOST_ROWS
from scrimp.text._sources import UNNAMED, Direction, Reading

_TALLY_BYTES = 512  # for a line, in two systems' statistics of BLEU and chrF and in one draw


class TestSet:
    """A checked test set. The translator must reserve `held_bytes` of its budget for it.

    If it `compares` models, it keeps the statistics of each line.
    """

    def __init__(
        self,
        names: Sequence[str],
        reading: Reading,
        folder: RunFolder,
        asked: Sequence[str | None] = (None, None),
        *,
        compares: bool = False,
    ) -> None:
        known = known_directions(folder)
        expected = (asked[0] or known[0][0], asked[1] or known[0][1])
        self._text = text = ParallelText.named(names, "--test", reading, expected)
        is_open = names_its_own_languages(folder) or any(asked)
        found, *others = text.by_direction() if is_open else text.sorted_into(known)
        if others:
            raise InputError(
                f"--test has {listed([found, *others])}. Score one direction at a time."
            )
        named = (None if is_open and each in UNNAMED else each for each in found)
        self._languages = [given or each for given, each in zip(asked, named, strict=True)]
        surveys = self._text.survey()
        self.held_bytes = 2 * max(found.held_bytes for found in surveys)  # it is read twice at once
        self.held_bytes += metric_bytes(max(found.longest for found in surveys[1::2]), chrf=True)
        self._groups = 1
        if compares:
            self._groups = max(1, min(MOST_ROWS, sum(found.lines for found in surveys[::2])))
            self.held_bytes += _TALLY_BYTES * self._groups

    def direction(self, translator: Translator) -> Direction:
        source, target = self._languages
        return direction_of(translator, source, target, ("--from", "--to"))

    def score(
        self,
        translator: Translator,
        search: SearchSettings,
        options: Options,
        on_reviews: OnReviews,
        output: BinaryIO | None = None,
    ) -> Metrics:
        """Translate the test set, a line of `output` for each pair, and return its metrics."""
        direction = self.direction(translator)
        metrics = Metrics(direction[1], chrf=True, groups=self._groups)
        sources = [(source for source, _ in self._text)]
        blocks = translate_blocks(translator, sources, direction, search, options, on_reviews)
        for found, (_, reference) in zip(chain.from_iterable(blocks), self._text, strict=True):
            metrics.add(found[0].text, reference)
            if output:
                output.write(found[0].text.replace("\n", " ").encode() + b"\n")
        return metrics
