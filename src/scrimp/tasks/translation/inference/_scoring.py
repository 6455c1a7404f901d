"""`scrimp score`: translating a test set and comparing it with its references."""

from collections.abc import Sequence
from itertools import chain

from scrimp.backends._registry import backend_of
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
from scrimp.text._sources import UNNAMED, Direction, Reading


class TestSet:
    """A checked test set. The translator must reserve `held_bytes` of its budget for it."""

    def __init__(
        self,
        names: Sequence[str],
        reading: Reading,
        folder: RunFolder,
        asked: Sequence[str | None] = (None, None),
    ) -> None:
        backend = backend_of(folder)
        known = (
            backend.read_run(folder).objectives.directions if folder.config.is_file() else [UNNAMED]
        )
        expected = (asked[0] or known[0][0], asked[1] or known[0][1])
        self._text = text = ParallelText.named(names, "--test", reading, expected)
        # A Hugging Face model has other names for its languages, and may know more of them.
        is_open = backend.is_pretrained or any(asked)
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

    def direction(self, translator: Translator) -> Direction:
        source, target = self._languages
        return direction_of(translator, source, target, ("--from", "--to"))

    def score(
        self,
        translator: Translator,
        search: SearchSettings,
        options: Options,
        on_reviews: OnReviews,
    ) -> dict[str, float | str]:
        """Translate the test set, and return BLEU, chrF and sacreBLEU's BLEU signature."""
        direction = self.direction(translator)
        metrics = Metrics(direction[1], chrf=True)
        sources = [(source for source, _ in self._text)]
        blocks = translate_blocks(translator, sources, direction, search, options, on_reviews)
        for found, (_, reference) in zip(chain.from_iterable(blocks), self._text, strict=True):
            metrics.add(found[0].text, reference)
        return {**metrics.scores(), "signature": metrics.signature()}
