"""`scrimp.TrainStep`: one whole update of any model, inside a budget."""

import math
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from scrimp.errors import InputError
from scrimp.memory._foreach import foreach_
from scrimp.memory._sizes import Size
from scrimp.optim._skipping import report_skipped
from scrimp.sparse._clipping import total_norm
from scrimp.train_step._accumulator import GradientAccumulator
from scrimp.train_step._passes import Loss
from scrimp.train_step._planning import StepPlan
from scrimp.train_step.probing._optimizer_cost import needs_closure


class TrainStep:
    """One update of any PyTorch model, inside a memory budget.

    It uses gradient accumulation and activation checkpointing as far as the budget demands. To
    learn what they cost, it also runs the model on parts of each new shape of batch, and then
    undoes the effects.

    Args:
        model: A module with all its parameters on one device, or its `DistributedDataParallel`.
        optimizer: Any `torch.optim` optimizer of the model's parameters.
        memory: The budget for the whole process. None takes 80% of what is available.
        loss: A function of `(model, micro_batch)` that returns the summed loss and the number of
            terms in that sum. None means a Hugging Face model, with `labels` in each batch.
        clip_norm: The largest global norm of the gradient. None or 0 turns clipping off.
        split: Whether a batch may be split into micro-batches. Pass False if its rows affect each
            other, as in a contrastive loss.

    Attributes:
        plan: How the last batch was run, or None before the first.
        skipped: The number of updates that were skipped because their gradient was not finite.

    Raises:
        InputError: An argument cannot be used, or the model is on several devices or has lazy
            layers.
    """

    plan: StepPlan | None
    skipped: int

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        memory: Size | None = None,
        loss: Loss | None = None,
        clip_norm: float | None = None,
        *,
        split: bool = True,
    ) -> None:
        if clip_norm is not None and not clip_norm >= 0:
            raise InputError(f"clip_norm must be 0 or more, but got {clip_norm!r}.")
        self._accumulate = GradientAccumulator(model, optimizer, memory, loss, split)
        self._optimizer, self._clip_norm = optimizer, clip_norm or math.inf
        self.plan, self.skipped, self._skipped_in_a_row = None, 0, 0

    def __call__(self, batch: Any) -> float:
        """Update the model on one batch.

        Args:
            batch: A tensor, or tuples, lists, dicts or dataclasses of them, with rows first.

        Returns:
            The mean loss.

        Raises:
            BudgetTooSmall: No way to run this batch fits. The weights have not changed.
            InputError: The batch has no rows, or `loss` does not return a sum and a count.
            ScrimpError: Five gradients in a row were not finite, or another rank failed.
        """
        results = []

        def closure() -> Any:
            results.append(self._clipped_gradient(batch))
            return results[-1][0]

        if needs_closure(self._optimizer):
            self._optimizer.step(closure)
        else:
            closure()
            if self._is_usable(results[0][1]):
                limited = self._accumulate.device.limited_to(self._accumulate.budget)
                with self._without_autocast(), limited:
                    self._optimizer.step()
        torch.clear_autocast_cache()  # if the caller's autocast spans updates, it has old weights
        return results[0][0]

    def _clipped_gradient(self, batch: Any) -> tuple[float, float | None]:
        """Set the gradients. Return the mean loss and their norm, or None if no term counted."""
        try:
            sums = self._accumulate(batch)
        finally:
            self.plan = self._accumulate.plan
        grads = [weight.grad for weight in self._accumulate.weights() if weight.grad is not None]
        with self._without_autocast():
            # On a GPU, this is the one time that the host waits.
            loss, count, norm = torch.cat([sums, total_norm(grads).to(sums)[None]]).tolist()
        if self._clip_norm < norm < math.inf:
            foreach_("mul_", grads, self._clip_norm / norm)
        return (loss / count, norm) if count else (0.0, None)

    def _without_autocast(self) -> torch.autocast:
        return torch.autocast(self._accumulate.device.torch.type, enabled=False)

    def _is_usable(self, norm: float | None) -> bool:
        if norm is None or math.isfinite(norm):
            self._skipped_in_a_row = 0
            return norm is not None
        self._accumulate.restore_buffers()
        self.skipped, self._skipped_in_a_row = self.skipped + 1, self._skipped_in_a_row + 1
        way_out = "Lower the learning rate, or check the batches."
        report_skipped("A gradient", self.skipped, self._skipped_in_a_row, way_out)
        return False
