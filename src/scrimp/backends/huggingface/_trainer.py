"""A pretrained model that learns to translate."""

from collections.abc import Sequence

from numpy.typing import ArrayLike

from scrimp.backends._protocols import WeightedBatch
from scrimp.backends.huggingface._learner import Allowance, PretrainedLearner, Rows
from scrimp.backends.huggingface._loss import PairLoss, rows_of
from scrimp.backends.huggingface._searching import search
from scrimp.backends.huggingface.tokenizing._tokenizer import PretrainedTokenizer
from scrimp.data._corpus import Batch
from scrimp.distributed._group import Ranks
from scrimp.ops._geometry import spans
from scrimp.optim._settings import UpdateSettings
from scrimp.planner._planner import Limits
from scrimp.runs._protocols import Update
from scrimp.search._settings import Scored, SearchSettings
from scrimp.text._sources import Direction
from scrimp.text._tokenizer import Ids
from scrimp.train_step import Offloader, WeightedRows

_SCORED_ROWS = 64  # that a rank takes at once, all padded to the longest of them


class PretrainedTrainer(PretrainedLearner):
    """The `Trainable` for a Hugging Face encoder-decoder."""

    def __init__(
        self,
        config: UpdateSettings,
        offloader: Offloader,
        tokenizer: PretrainedTokenizer,
        limits: Limits,
        allowance: Allowance,
        ranks: Ranks,
    ) -> None:
        smoothed = PairLoss(offloader.module, config.label_smoothing)
        plain = PairLoss(offloader.module, 0)
        super().__init__(config, offloader, allowance, ranks, smoothed, plain)
        self.tokenizer = tokenizer
        self.limits = limits

    def update(self, tasks: Sequence[WeightedBatch], step: int, lr: float) -> Update:
        batches = [
            WeightedRows(self._rows(task.batch, task.direction), task.weight, task.target_tokens)
            for task in tasks
        ]
        return self.step_on(batches, step, lr)

    def loss(self, batch: Batch, direction: Direction) -> float:
        parts = spans(len(batch.sources), _SCORED_ROWS * self.ranks.size)
        return self.summed_loss(self._rows(batch[span], direction) for span in parts)

    def search(
        self,
        sources: list[Ids],
        direction: Direction,
        limits: list[int],
        settings: SearchSettings,
        banned: ArrayLike,
    ) -> list[list[Scored]]:
        with self.searching():
            found = search(
                self._offloader,
                self._allowance.search_bytes,
                self.tokenizer,
                sources[self._own],
                direction,
                limits[self._own],
                settings,
                banned,
            )
        shares = self.ranks.gather(found)
        size = self.ranks.size
        return [shares[index % size][index // size] for index in range(len(sources))]

    def _rows(self, batch: Batch, direction: Direction) -> Rows:
        tag = self.tokenizer.source_tag(direction)
        start = self.tokenizer.prompt(direction)[0]
        return rows_of(batch, tag, start, self.tokenizer.pad)
