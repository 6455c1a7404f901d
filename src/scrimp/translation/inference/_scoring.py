"""`scrimp score`: translating a test set and comparing it with its references."""

from collections.abc import Sequence
from itertools import chain

from scrimp.errors import InputError
from scrimp.search._settings import SearchSettings
from scrimp.text._metrics import Metrics, metric_bytes
from scrimp.text._parallel import ParallelText, listed
from scrimp.text._sources import Reading
from scrimp.translation.inference._translator import Translator, translate_blocks
from scrimp.translation.run._folder import RunFolder


class TestSet:
    """A checked test set. The translator must reserve `held_bytes` of its budget for it."""

    def __init__(self, names: Sequence[str], reading: Reading, folder: RunFolder) -> None:
        known = folder.read_run().objectives.directions
        self._text = ParallelText.named(names, "--test", reading, known[0])
        self._direction, *others = self._text.sorted_into(known)
        if others:
            raise InputError(
                f"--test has {listed([self._direction, *others])}. Score one direction at a time."
            )
        surveys = self._text.survey()
        self.held_bytes = 2 * max(found.held_bytes for found in surveys)  # it is read twice at once
        self.held_bytes += metric_bytes(max(found.longest for found in surveys[1::2]), chrf=True)

    def score(self, translator: Translator, search: SearchSettings) -> dict[str, float | str]:
        """Translate the test set, and return BLEU, chrF and sacreBLEU's BLEU signature."""
        metrics = Metrics(self._direction[1], chrf=True)
        sources = [(source for source, _ in self._text)]
        blocks = translate_blocks(translator, sources, self._direction, search)
        for found, (_, reference) in zip(chain.from_iterable(blocks), self._text, strict=True):
            metrics.add(found[0].text, reference)
        return {**metrics.scores(), "signature": metrics.signature()}
