"""`scrimp.TrainStep`: one whole update of any model, inside a budget."""

import logging
import math
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from scrimp.errors import InputError
from scrimp.memory._overrun import keeping_to, reporting_overruns
from scrimp.memory._sizes import Size
from scrimp.optim._skipping import report_skipped
from scrimp.train_step._accumulator import FAILED_ELSEWHERE, GradientAccumulator
from scrimp.train_step._budget import Budget, Folder
from scrimp.train_step._data_parallel import ranks_of, unsynchronised, unwrapped
from scrimp.train_step._hugging_face import HuggingFaceLoss
from scrimp.train_step._losses import FunctionLoss, Loss, LossFunction
from scrimp.train_step._plan import StepPlan
from scrimp.train_step._runner import BatchRunner, Split
from scrimp.train_step.probing._optimizer_cost import needs_closure
from scrimp.train_step.restoring._snapshot import in_eval_mode
from scrimp.train_step.saving._folder import load, save, verified
from scrimp.train_step.stepping._integrity import Integrity

_log = logging.getLogger("scrimp")
_NO_TERMS = "The loss of this batch counts no term, as when every label is -100"


class TrainStep:
    """One update of any PyTorch model, inside a memory budget.

    It uses gradient accumulation and activation checkpointing as far as the budget demands. To
    learn what they cost, it also runs the model on parts of each new shape of batch, and then
    undoes the effects. bf16 and fp16 weights train through fp32 gradients and master weights.

    Args:
        model: A module with all its parameters on one device, or its `DistributedDataParallel`.
        optimizer: Any `torch.optim` optimizer of the model's parameters. Without one, only
            `evaluate` and `generate` work.
        memory: The budget for the whole process. None takes 80% of what is available.
        loss: A function of `(model, micro_batch)` that returns the summed loss and the number of
            terms in that sum. None means a Hugging Face model, with `labels` in each batch.
        clip_norm: The largest global norm of the gradient. None or 0 turns clipping off.
        split: True splits a batch into micro-batches only if that gives the same update. False
            never splits, and "always" does not check.
        seed: If given, dropout masks and torch's other draws depend only on it, the update and the
            row. Otherwise they follow from torch's generator. No mask depends on the budget.
        offload: A folder on a disk, for the optimizer state, gradients, weights and activations
            that do not fit. A GPU uses host memory first.

    Attributes:
        plan: How the last update was run, or None before the first.
        skipped: The number of updates that were skipped because their gradient was not finite.
        updates: The number of batches trained on. `seed` uses it, and `load` restores it.

    Raises:
        InputError: An argument cannot be used, the model is on several devices or has lazy layers,
            or `offload` is in RAM or cannot step this optimizer.
    """

    plan: StepPlan | None
    skipped: int
    updates: int

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | None = None,
        memory: Size | None = None,
        loss: LossFunction | None = None,
        clip_norm: float | None = None,
        *,
        split: Split = True,
        seed: int | None = None,
        offload: Folder | None = None,
    ) -> None:
        if clip_norm is not None and not clip_norm >= 0:
            raise InputError(f"clip_norm must be 0 or more, but got {clip_norm!r}.")
        if seed is not None and (not isinstance(seed, int) or isinstance(seed, bool)):
            raise InputError(f"seed must be a whole number or None, but got {seed!r}.")
        self._model = model
        self._module = unwrapped(model)
        self._ranks = ranks_of(model)
        self._budget = Budget.of(self._module, memory, offload)
        self._accumulator = None
        if optimizer is not None:
            own_loss = _loss_of(self._module, loss)
            self._accumulator = GradientAccumulator(model, optimizer, self._budget, own_loss, split)
        self._evaluator = BatchRunner(
            model, _loss_of(self._module, loss), optimizer, self._budget, split, trains=False
        )
        self._integrity = Integrity()
        self._clip_norm = clip_norm or math.inf
        self._seed = seed
        self._skipped_in_a_row = 0
        self.plan = None
        self.skipped = 0
        self.updates = 0

    def __call__(self, batch: Any) -> float:
        """Update the model on one batch.

        If Ctrl-C comes during the optimizer's step, the update is finished first. After any other
        failure there, all methods but `load` refuse to go on.

        Args:
            batch: A tensor, or tuples, lists, dicts or dataclasses of them, with rows first.

        Returns:
            The mean loss. If the loss counts no term, it is 0, and the weights stay as they are.

        Raises:
            BudgetTooSmall: No way to run this batch fits. The weights have not changed.
            InputError: The batch has no rows, `loss` does not return a sum and a count, or there
                is no optimizer.
            ScrimpError: Five gradients in a row were not finite, another rank failed, or the
                offload folder has too little space.
        """
        self._integrity.require_whole()
        optimizer = self._optimizer
        try:
            if needs_closure(optimizer):
                return self._update_by_closure(batch)
            loss, norm = self._clipped_gradient(batch)
            if not self._is_usable(norm):
                self._count_update()
                return loss
            with (
                self._without_autocast(),
                keeping_to(self._budget.device, self._budget.nbytes),
                self._accumulate.stepping(),
                self._integrity.changing(),
            ):
                optimizer.step()
                self._count_update()
            return loss
        finally:
            self._accumulate.finish()

    def evaluate(self, batch: Any) -> float:
        """Compute the loss of a batch in eval mode, inside the budget and with no update.

        Args:
            batch: A batch of the same form as for an update.

        Returns:
            The mean loss, over all ranks. It is 0 if the loss counts no term.

        Raises:
            BudgetTooSmall: No way to run this batch fits.
            InputError: The batch has no rows, or `loss` does not return a sum and a count.
        """
        self._integrity.require_whole()
        self._drop_gradients()
        with (
            in_eval_mode(self._module),
            unsynchronised(self._model),
            self._ranks.failing_together(FAILED_ELSEWHERE),
        ):
            results = self._evaluator([batch])
        sums = self._evaluator.summed(results)
        self._ranks.sum_(sums)
        loss, count = sums.tolist()
        if not count:
            _log.warning(f"{_NO_TERMS}, so its loss is given as 0.")
            return 0.0
        return float(loss / count)

    def generate(self, **inputs: Any) -> Any:
        """Call a Hugging Face model's `generate` in eval mode, on as many rows at a time as fit.

        Args:
            **inputs: The keyword arguments of the model's `generate`.

        Returns:
            What `generate` returns. Sampling draws other tokens when the batch is split.

        Raises:
            BudgetTooSmall: One row does not fit, or the whole batch does not and cannot be split.
            InputError: The model has no `generate`.
        """
        self._integrity.require_whole()
        self._drop_gradients()
        with in_eval_mode(self._module), self._watching():
            return self._evaluator.generate(inputs)

    def save(self, folder: Folder) -> None:
        """Save the model, and all that `load` needs to go on exactly, inside the budget.

        transformers and PEFT load the folder by themselves. Weights keep their dtype. An earlier
        save there stays whole until this one is. With several ranks, call it on all of them.

        Args:
            folder: Where to write. It is made if it does not exist.

        Raises:
            ScrimpError: The folder could not be written, or the last update stopped half way.
        """
        self._integrity.require_whole()
        counters = self.updates, self.skipped, self._skipped_in_a_row, self._seed
        where = Path(folder).expanduser()
        with self._watching():
            save(where, self._runner, self._optimizer, self._ranks, counters)

    def load(self, folder: Folder) -> None:
        """Restore the weights, the optimizer, the counters and the global random generators.

        The budget may differ from the one that saved them. A scheduler's state is not included.

        Args:
            folder: A folder that `save` wrote.

        Raises:
            InputError: The save is damaged, or is of another model or optimizer. Nothing changed.
            BudgetTooSmall: The optimizer's state does not fit, and there is no `offload`.
        """
        where = Path(folder).expanduser()
        state = verified(where, self._runner, self._optimizer)
        with self._watching(), self._integrity.changing():
            load(where, state, self._runner, self._optimizer, self._ranks.rank)
            self.updates, self.skipped, self._skipped_in_a_row, seed = state["counters"]
            if self._seed is None:
                self._seed = seed

    @property
    def _accumulate(self) -> GradientAccumulator:
        if self._accumulator is None:
            raise InputError("With no optimizer, a TrainStep can only evaluate and generate.")
        return self._accumulator

    @property
    def _optimizer(self) -> Optimizer:
        return self._accumulate.optimizer

    @property
    def _runner(self) -> BatchRunner:
        return self._accumulate.runner

    def _drop_gradients(self) -> None:
        if self._accumulator:
            self._runner.drop_gradients()

    def _watching(self) -> AbstractContextManager[None]:
        return reporting_overruns(self._budget.device, self._budget.nbytes)

    def _update_by_closure(self, batch: Any) -> float:
        """Step an optimizer, such as LBFGS, that computes the gradient as often as it likes."""
        losses = []

        def closure() -> Any:
            losses.append(self._clipped_gradient(batch)[0])
            if len(losses) == 1:  # until now, a failure has left the weights as they were
                changing.enter_context(self._integrity.changing())
            return losses[-1]

        with self._accumulate.stepping(), ExitStack() as changing:
            self._optimizer.step(closure)
            self._count_update()
        return losses[0]

    def _count_update(self) -> None:
        self.plan = self._runner.plan_with_traffic()
        torch.clear_autocast_cache()  # if the caller's autocast spans updates, it has old weights
        self.updates += 1

    def _clipped_gradient(self, batch: Any) -> tuple[float, float | None]:
        """Set the gradients. Return the mean loss and their norm, or None if no term counted."""
        key = None if self._seed is None else (self._seed, self.updates)
        try:
            sums = self._accumulate([batch], key)
        finally:
            self.plan = self._runner.plan
        with self._without_autocast():
            # On a GPU, this is the one time that the host waits.
            loss, count, norm = torch.cat([sums, self._accumulate.norm().to(sums)[None]]).tolist()
        if self._clip_norm < norm < math.inf:
            self._accumulate.scale(self._clip_norm / norm)
        if not count:
            _log.warning(f"{_NO_TERMS}, so the weights stay as they were.")
            return 0.0, None
        return loss / count, norm

    def _without_autocast(self) -> torch.autocast:
        return torch.autocast(self._budget.device.torch.type, enabled=False)

    def _is_usable(self, norm: float | None) -> bool:
        if norm is None or math.isfinite(norm):
            self._skipped_in_a_row = 0
            return norm is not None
        self._runner.restore_buffers()
        self.skipped += 1
        self._skipped_in_a_row += 1
        way_out = "Lower the learning rate, or check the batches."
        report_skipped("A gradient", self.skipped, self._skipped_in_a_row, way_out)
        return False


def _loss_of(module: nn.Module, function: LossFunction | None) -> Loss:
    """Training and evaluating each get their own, as what one finds out depends on the mode."""
    if function:
        return FunctionLoss(function)
    return HuggingFaceLoss(module)
