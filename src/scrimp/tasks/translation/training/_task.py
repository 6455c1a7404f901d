"""Translation, as the loop sees it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

from scrimp.backends._inputs import TextStatistics
from scrimp.backends._protocols import Trainable, WeightedBatch
from scrimp.runs._progress import Progress, Scores
from scrimp.runs._protocols import Stop
from scrimp.settings._objectives import Objectives
from scrimp.tasks.translation.inference._lines import LineTranslator
from scrimp.tasks.translation.preprocess._texts import Texts
from scrimp.tasks.translation.training._data_loader import DataLoader
from scrimp.tasks.translation.training._validation import Validation


class TranslationTask:
    """The `Task` of a run's objectives. Only rank 0 has `texts`."""

    def __init__(
        self,
        objectives: Objectives,
        texts: Texts | None,
        loader: DataLoader,
        backend: Trainable,
        progress: Progress,
    ) -> None:
        self._loader = loader
        self._backend = backend
        translator = LineTranslator(backend, loader.length_ratio)
        self._validation = Validation(objectives, texts, translator, progress)
        self.per_epoch = loader.per_epoch
        self.can_validate = bool(self._validation)

    def batches(
        self, first_step: int
    ) -> AbstractContextManager[Iterator[dict[str, WeightedBatch]]]:
        return self._loader.reading(first_step, self._backend)

    def validate(self, stop: Stop) -> Scores | None:
        return self._validation.run(stop)

    def merit(self, scores: Scores) -> tuple[float, ...]:
        return scores["bleu"], -scores["loss"]  # early on, BLEU is 0 and only the loss moves

    def caveats(self) -> Scores:
        return {"on_seen_text": True} if self._loader.overlaps_validation else {}

    def samples(self) -> list[list[str]]:
        return self._validation.samples()

    def model_metadata(self) -> dict[str, Any]:
        statistics = TextStatistics(self._loader.length_ratio, self._loader.has_paragraphs)
        return statistics.as_metadata()
