"""A pretrained model with its optimizer, which runs batches as `TrainStep` does."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from scrimp.backends._protocols import WeightedBatch
from scrimp.backends.huggingface._loss import PairLoss, Rows, rows_of
from scrimp.backends.huggingface._searching import search
from scrimp.backends.huggingface._tensors import (
    all_tensors,
    fill_with_zeros,
    merged_weights,
    saved,
)
from scrimp.backends.huggingface.tokenizing._tokenizer import PretrainedTokenizer
from scrimp.checkpoint._saving import Saved
from scrimp.data._corpus import Batch
from scrimp.distributed._group import Ranks
from scrimp.ops._geometry import spans
from scrimp.optim._adamw import BETAS, EPS
from scrimp.optim._settings import UpdateSettings
from scrimp.planner._planner import Limits
from scrimp.runs._protocols import MemoryReport, Update
from scrimp.search._beam_search import Scored
from scrimp.search._settings import SearchSettings
from scrimp.text._sources import Direction
from scrimp.text._tokenizer import Ids
from scrimp.train_step._accumulator import GradientAccumulator
from scrimp.train_step._budget import Budget
from scrimp.train_step._passes import Result
from scrimp.train_step._runner import BatchRunner
from scrimp.train_step.offloading._offloader import Offloader
from scrimp.train_step.offloading._planner import OffloadPlanner
from scrimp.train_step.restoring._snapshot import in_eval_mode

_SCORED_ROWS = 64
_MOMENTS = "exp_avg", "exp_avg_sq"


class Allowance(NamedTuple):
    """What the planner has given to a run."""

    report: MemoryReport  # the run keeps to its predicted peak, so spare memory changes nothing
    runtime_bytes: int
    search_bytes: int


def adamw(model: torch.nn.Module, weight_decay: float) -> torch.optim.AdamW:
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    return torch.optim.AdamW(trained, 0, BETAS, EPS, weight_decay, fused=True)


def in_precision(precision: str, where: torch.device) -> AbstractContextManager[object]:
    return torch.autocast(where.type, torch.bfloat16, precision == "bf16", cache_enabled=False)


class PretrainedTrainer:
    """The `Trainable` for a Hugging Face model. Every rank has all of it, and every Nth row."""

    def __init__(
        self,
        config: UpdateSettings,
        offloader: Offloader,
        tokenizer: PretrainedTokenizer,
        limits: Limits,
        allowance: Allowance,
        ranks: Ranks,
    ) -> None:
        self.tokenizer, self.limits, self.ranks = tokenizer, limits, ranks
        self.device, self._store = offloader.store.device, offloader.store
        self._config, self._offloader, self._allowance = config, offloader, allowance
        self._model = model = offloader.module.train()
        self._optimizer = optimizer = adamw(model, config.weight_decay)
        offloader.optimizer, offloader.is_for_training = optimizer, True
        usable = offloader if self._store.file else None
        budget = Budget(self.device, allowance.report.predicted_peak_bytes, usable, False)
        smoothed = PairLoss(model, config.label_smoothing)
        self._accumulate = GradientAccumulator(model, optimizer, budget, smoothed, "always")
        self._runner = self._accumulate.runner
        self._evaluate = BatchRunner(
            model, model, PairLoss(model, 0), optimizer, budget, "always", trains=False
        )
        for runner in self._runner, self._evaluate:
            runner.planner.least_runtime, runner.passes.has_run = allowance.runtime_bytes, True
            runner.passes.first_row, runner.passes.row_step = ranks.rank, ranks.size
            runner.passes.traits.dropout_layouts = {}  # these models have their rows first
        with self._in_precision():
            self._runner.planner.follow_changes(chunked_loss=True)
        self._make_room_for_search()

    def update(self, tasks: Sequence[WeightedBatch], step: int, lr: float) -> Update:
        # The accumulator divides by the number of rows, and each task wants its own mean.
        count = sum(max(1, len(task.batch.sources[self._own])) for task in tasks)
        factors = [count * task.weight / task.batch.target_tokens for task in tasks]
        batches = [
            self._own_rows(t.batch, t.direction, f) for t, f in zip(tasks, factors, strict=True)
        ]
        with self.ranks.together(), self._in_precision():
            self._accumulate(batches, (self._config.seed, step))
        self._sum_gradients()
        sums = _losses_by_batch(self._accumulate.outputs, batches)
        *losses, norm = torch.cat([sums, self._accumulate.norm().to(sums)[None]]).tolist()
        losses, (norm,) = (
            self.ranks.sum(*losses),
            self.ranks.max(norm if norm < math.inf else math.inf),
        )
        if math.isfinite(norm):
            if 0 < self._config.clip_norm < norm:
                self._accumulate.scale(self._config.clip_norm / norm)
            self._optimizer.param_groups[0]["lr"] = lr
            with self._accumulate.stepping():
                self._optimizer.step()
        self._runner.drop_gradients()
        return Update([x / t.batch.target_tokens for x, t in zip(losses, tasks, strict=True)], norm)

    def loss(self, batch: Batch, direction: Direction) -> float:
        total = 0.0
        with self.ranks.together(), in_eval_mode(self._model):
            for span in spans(len(batch.sources), _SCORED_ROWS * self.ranks.size):
                rows = [self._own_rows(batch[span], direction, 1.0)]
                total += float(_losses_by_batch(self._evaluate(rows), rows))
        return self.ranks.sum(total)[0]

    def search(
        self,
        sources: list[Ids],
        direction: Direction,
        limits: list[int],
        settings: SearchSettings,
        banned: ArrayLike,
    ) -> list[list[Scored]]:
        own, size = self._own, self.ranks.size
        with self.ranks.together(), in_eval_mode(self._model):
            self._make_room_for_search()
            model = self._offloader, self._allowance.search_bytes, self.tokenizer
            found = search(*model, sources[own], direction, limits[own], settings, banned)
        shares = self.ranks.gather(found)
        return [shares[index % size][index // size] for index in range(len(sources))]

    def weights(self) -> list[Saved]:
        return merged_weights(self._model, self._store)

    def state(self) -> list[Saved]:
        found: list[Saved] = []
        for name, tensor in all_tensors(self._model).items():
            state = {"weights": tensor} | (self._state_of(tensor) if tensor.requires_grad else {})
            found += (saved(f"{kind}/{name}", state[kind], self._store) for kind in sorted(state))
        return found

    def after_load(self, optimizer_steps: int) -> None:
        """Each weight has its own count of steps, as LayerDrop may leave some out."""

    def ema_weights(self) -> AbstractContextManager[None]:
        return nullcontext()

    def memory(self) -> MemoryReport:
        report, plan = self._allowance.report, self._runner.plan
        names = {"working": "workspace"}
        held = {names.get(name, name): size for name, size in (plan.parts if plan else {}).items()}
        parts = {name: [sizes[0], held.get(name, 0)] for name, sizes in report.parts.items()}
        return report._replace(parts=parts)

    @property
    def _own(self) -> slice:
        return slice(self.ranks.rank, None, self.ranks.size)

    def _in_precision(self) -> AbstractContextManager[object]:
        return in_precision(self._allowance.report.precision, self.device.torch)

    def _own_rows(self, batch: Batch, direction: Direction, factor: float) -> Rows:
        """Return this rank's rows. They are padded as the whole batch is, which keys dropout."""
        tokenizer, own = self.tokenizer, self._own
        if self.ranks.rank >= len(batch.sources):  # it has to draw the same random numbers
            own, factor = slice(1), 0.0
        tag, start = tokenizer.source_tag(direction), tokenizer.prompt(direction)[0]
        rows = rows_of(batch, tag, start, tokenizer.pad, factor)
        return {name: v[own].contiguous() if torch.is_tensor(v) else v for name, v in rows.items()}

    def _make_room_for_search(self) -> None:
        if isinstance(planner := self._runner.planner, OffloadPlanner):
            self._offloader.begin()
            planner.make_room(self._allowance.search_bytes)
        self.device.release_cached()

    def _sum_gradients(self) -> None:
        for weight in self._accumulate.weights() if self.ranks.size > 1 else ():
            if offloaded := self._offloader.gradients.get(weight):
                offloaded.change(self.ranks.sum_)
            elif weight.grad is not None:  # in the same slices, as another rank may offload it
                for part in self._store.slices(weight):
                    self.ranks.sum_(weight.grad.view(-1)[part])

    def _state_of(self, weight: Tensor) -> dict[str, Any]:
        """Return a weight's optimizer state, which starts as zeros."""
        if not (state := self._optimizer.state[weight]):
            away = weight in self._offloader.placement.weights_of("optimizer")
            state["step"] = torch.zeros((), dtype=torch.float32, device=self.device.torch)
            for name in _MOMENTS:
                moment = self._offloader.empty(weight.shape, weight.dtype, offloaded=away)
                state[name] = fill_with_zeros(moment, self._store)
        return dict(state)


def _losses_by_batch(results: list[Result], batches: list[Rows]) -> Tensor:
    """Sum the losses of each batch's micro-batches, which come in order and count their rows."""
    ends = list(accumulate(len(rows["labels"]) for rows in batches))
    sums, done = results[0].loss.new_zeros(len(batches)), 0
    for result in results:
        index = int(np.searchsorted(ends, done, "right"))
        if batches[index]["factor"]:
            sums[index] += result.output.reshape(())
        done += int(result.terms)
    return sums
