"""A causal language model that learns its answers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from scrimp.backends.causal._adapters import adapter_tensors
from scrimp.backends.causal._answering import Answer, Answering
from scrimp.backends.causal._loss import AnswerLoss, Rows, all_trained
from scrimp.backends.causal._traits import Traits
from scrimp.backends.huggingface._learner import Allowance, PretrainedLearner
from scrimp.backends.huggingface._tensors import saved
from scrimp.checkpoint._saving import Saved
from scrimp.data._labelled import Labelled
from scrimp.distributed._group import Ranks
from scrimp.errors import BudgetTooSmall
from scrimp.optim._settings import UpdateSettings
from scrimp.runs._protocols import Update
from scrimp.train_step import Offloader, WeightedRows, in_eval_mode


class ChatBatch(NamedTuple):
    """The sequences of one update. Its loss is the mean over all their trained tokens."""

    sequences: list[Labelled]
    weight: float = 1.0

    @property
    def target_tokens(self) -> int:
        return sum(each.answer_tokens for each in self.sequences)


class Setup(NamedTuple):
    """What the planner has found out about the model, and decided for it."""

    traits: Traits
    rows: Rows
    stop_ids: Sequence[int]
    positions: int
    longest_packed: int


class ChatTrainer(PretrainedLearner):
    """The `Learner` of a causal language model. Every rank takes a share of the sequences."""

    def __init__(
        self,
        config: UpdateSettings,
        offloader: Offloader,
        allowance: Allowance,
        ranks: Ranks,
        setup: Setup,
    ) -> None:
        model = offloader.module
        head = setup.traits.head
        smoothed = AnswerLoss(model, setup.rows, config.label_smoothing, head)
        plain = AnswerLoss(model, setup.rows, 0, head)
        super().__init__(config, offloader, allowance, ranks, smoothed, plain)
        self.longest_packed = setup.longest_packed
        self._rows = setup.rows
        self._adapter = adapter_tensors(model)
        self._answering = Answering(
            self._evaluator, setup.stop_ids, setup.positions, lambda: setup.longest_packed
        )
        self.trained_parameters = sum(w.numel() for w in model.parameters() if w.requires_grad)

    def update(self, batches: Sequence[ChatBatch], step: int, lr: float) -> Update:
        (batch,) = batches
        terms = batch.target_tokens
        if self._config.dropout:  # its masks are keyed by row, so each example needs its own
            rows = self._rows.padded(batch.sequences)
            return self.step_on([WeightedRows(rows, batch.weight, terms)], step, lr)
        with self.ranks.together(), self._in_precision():
            own_loss = self._accumulated(self._share(batch.sequences), terms, step)
        (loss,), norm = self._step_if_finite(own_loss[None], lr)
        return Update([loss / terms], norm)

    def loss(self, sequences: Sequence[Labelled]) -> float:
        """Return the summed loss of the trained tokens."""
        total = 0.0
        with self.ranks.together(), in_eval_mode(self._model):
            own = self._share(sequences)
            while own:
                try:
                    results = self._evaluator([row for _, row in self._rows.of(own)])
                except BudgetTooSmall:
                    if not self._rows.halve():
                        raise
                else:
                    total, _ = self._evaluator.summed(results).tolist()
                    break
        return self.ranks.sum(total)[0]

    def answers(self, prompts: Sequence[list[int]], limits: Sequence[int]) -> list[Answer]:
        """Return the greedy answer to each prompt."""
        with self.searching():
            found = self._answering.search(prompts[self._own], limits[self._own])
        shares = self.ranks.gather([best for best, *_ in found])
        size = self.ranks.size
        return [Answer(*shares[index % size][index // size]) for index in range(len(prompts))]

    def weights(self) -> list[Saved]:
        if not self._adapter:
            return super().weights()
        return [saved(name, tensor, self._store) for name, tensor in self._adapter.items()]

    def _saved_tensors(self) -> dict[str, Tensor]:
        """A frozen base stays in its own files."""
        return self._adapter or super()._saved_tensors()

    def _share(self, sequences: Sequence[Labelled]) -> list[Labelled]:
        """Deal the sequences out from the longest on, so that the ranks have about equal work."""
        return sorted(sequences, key=lambda each: -len(each.ids))[self._own]

    def _accumulated(self, sequences: list[Labelled], terms: int, step: int) -> Tensor:
        """Set the gradients, and return this rank's summed loss."""
        key = self._config.seed, step
        weight = 1.0
        if not sequences:  # it needs gradients all the same, to add to the other ranks'
            sequences = [all_trained(2)]
            weight = 0.0
        while True:
            rows: list[Any] = [row for _, row in self._rows.of(sequences)]
            try:
                sums = self._accumulate.weighted(
                    [WeightedRows(r, weight, terms) for r in rows], key
                )
            except BudgetTooSmall:  # the size of a pack was only an estimate
                if not self._rows.halve():
                    raise
            else:
                return sums.sum() if weight else torch.zeros_like(sums[0])
