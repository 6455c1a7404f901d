"""Any pretrained model with its optimizer, which takes batches as `TrainStep` does.

It knows no task. A task's trainer turns its examples into rows, and decides how to generate.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from scrimp.backends.huggingface._tensors import (
    all_tensors,
    fill_with_zeros,
    merged_weights,
    saved,
)
from scrimp.checkpoint._saving import Saved
from scrimp.distributed._group import Ranks
from scrimp.optim._adamw import BETAS, EPS
from scrimp.optim._settings import UpdateSettings
from scrimp.runs._protocols import MemoryReport, Update
from scrimp.train_step import (
    BatchRunner,
    Budget,
    GradientAccumulator,
    Loss,
    Offloader,
    RowLayout,
    WeightedRows,
    in_eval_mode,
)

Rows = dict[str, Tensor]  # a model's inputs and its "labels", each with rows first

MOMENTS = "exp_avg", "exp_avg_sq"  # AdamW's state, each of its weight's size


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


class PretrainedLearner:
    """All of a `Learner` but its `update`. Every rank has the whole model, and every Nth row.

    Every rank passes the same whole batches. The losses must be sums over rows that do not affect
    each other, as no split is checked.
    """

    def __init__(
        self,
        config: UpdateSettings,
        offloader: Offloader,
        allowance: Allowance,
        ranks: Ranks,
        training_loss: Loss,
        scoring_loss: Loss,
    ) -> None:
        self.ranks = ranks
        self.device = offloader.store.device
        self._config = config
        self._offloader = offloader
        self._store = offloader.store
        self._allowance = allowance
        self._model = offloader.module.train()
        self._optimizer = adamw(self._model, config.weight_decay)
        budget = Budget(
            self.device,
            allowance.report.predicted_peak_bytes,
            offloader if self._store.file else None,
            suggests_offload=False,
            planned_runtime=allowance.runtime_bytes,
        )
        layout = RowLayout(first=ranks.rank, step=ranks.size, come_first=True)
        self._accumulate = GradientAccumulator(
            self._model, self._optimizer, budget, training_loss, "always", layout
        )
        self._runner = self._accumulate.runner
        self._evaluator = BatchRunner(
            self._model, scoring_loss, self._optimizer, budget, "always", layout, trains=False
        )
        with self._in_precision():
            self._runner.follow_changes()  # so that the first placement has room for the state
        self._runner.make_room(allowance.search_bytes)

    def step_on(self, batches: Sequence[WeightedRows], step: int, lr: float) -> Update:
        """Take one optimizer step on the weighted sum of the batches' mean losses."""
        shares = [self._share_of(batch) for batch in batches]
        with self.ranks.together(), self._in_precision():
            sums = self._accumulate.weighted(shares, (self._config.seed, step))
        for index, share in enumerate(shares):
            if not share.weight:
                sums[index] = 0.0
        losses, norm = self._step_if_finite(sums, lr)
        means = [loss / batch.terms for loss, batch in zip(losses, batches, strict=True)]
        plan = self._runner.plan_with_traffic()
        return Update(means, norm, plan.written_bytes if plan else 0)

    def summed_loss(self, batches: Iterable[Rows]) -> float:
        """Return the scoring loss of all the batches, in eval mode."""
        total = 0.0
        with self.ranks.together(), in_eval_mode(self._model):
            for rows in batches:
                share = self._share_of(WeightedRows(rows, weight=1.0, terms=1))
                loss, _ = self._evaluator.summed(self._evaluator([share.rows])).tolist()
                if share.weight:
                    total += loss
        return self.ranks.sum(total)[0]

    @contextmanager
    def searching(self) -> Iterator[None]:
        """Put the model in eval mode, and leave the allowance's `search_bytes` free."""
        with self.ranks.together(), in_eval_mode(self._model):
            self._runner.make_room(self._allowance.search_bytes)
            yield

    def weights(self) -> list[Saved]:
        return merged_weights(self._model, self._store)

    def state(self) -> list[Saved]:
        found: list[Saved] = []
        for name, tensor in self._saved_tensors().items():
            state = {"weights": tensor}
            if tensor.requires_grad:
                state |= self._state_of(tensor)
            found += (saved(f"{kind}/{name}", state[kind], self._store) for kind in sorted(state))
        return found

    def after_load(self, optimizer_steps: int) -> None:
        """Each weight has its own count of steps, as LayerDrop may leave some out."""

    def ema_weights(self) -> AbstractContextManager[None]:
        return nullcontext()

    def memory(self) -> MemoryReport:
        report = self._allowance.report
        held = {}
        if self._runner.plan:
            held = dict(self._runner.plan.parts)
            held["workspace"] = held.pop("working")
        parts = {name: [sizes[0], held.get(name, 0)] for name, sizes in report.parts.items()}
        return report._replace(parts=parts)

    @property
    def _own(self) -> slice:
        """This rank's rows of any batch."""
        return slice(self.ranks.rank, None, self.ranks.size)

    def _saved_tensors(self) -> dict[str, Tensor]:
        return all_tensors(self._model)

    def _step_if_finite(self, own_losses: Tensor, lr: float) -> tuple[list[float], float]:
        """Step on the ranks' summed gradients. Return their summed losses, and the norm."""
        self._sum_gradients()
        # On a GPU, this is the one time that the host waits.
        own_norm = self._accumulate.norm().to(own_losses)
        *losses, norm = torch.cat([own_losses, own_norm[None]]).tolist()
        losses = self.ranks.sum(*losses)
        # A maximum over ranks need not pass a NaN on.
        (norm,) = self.ranks.max(norm if math.isfinite(norm) else math.inf)
        if math.isfinite(norm):
            self._step(norm, lr)
        self._runner.drop_gradients()
        return losses, norm

    def _share_of(self, batch: WeightedRows) -> WeightedRows:
        """Return this rank's rows. They stay padded as the whole batch is, which keys dropout."""
        own = self._own
        weight = batch.weight
        if self.ranks.rank >= len(batch.rows["labels"]):
            # It has none, but it has to draw the same random numbers as the others.
            own = slice(1)
            weight = 0.0
        rows = {name: tensor[own].contiguous() for name, tensor in batch.rows.items()}
        return WeightedRows(rows, weight, batch.terms)

    def _in_precision(self) -> AbstractContextManager[object]:
        return in_precision(self._allowance.report.precision, self.device.torch)

    def _sum_gradients(self) -> None:
        if self.ranks.size == 1:
            return
        for weight in self._accumulate.weights():
            offloaded = self._offloader.gradients.get(weight)
            if offloaded:
                offloaded.change(self.ranks.sum_)
            elif weight.grad is not None:  # in the same slices, as another rank may offload it
                for part in self._store.slices(weight):
                    self.ranks.sum_(weight.grad.view(-1)[part])

    def _step(self, norm: float, lr: float) -> None:
        if 0 < self._config.clip_norm < norm:
            self._accumulate.scale(self._config.clip_norm / norm)
        self._optimizer.param_groups[0]["lr"] = lr
        with self._accumulate.stepping():
            self._optimizer.step()

    def _state_of(self, weight: Tensor) -> dict[str, Any]:
        """Return a weight's optimizer state, which starts as zeros."""
        state = self._optimizer.state[weight]
        if not state:
            away = weight in self._offloader.placement.weights_of("optimizer")
            state["step"] = torch.zeros((), dtype=torch.float32, device=self.device.torch)
            for name in MOMENTS:
                moment = self._offloader.empty(weight.shape, weight.dtype, offloaded=away)
                state[name] = fill_with_zeros(moment, self._store)
        return dict(state)
