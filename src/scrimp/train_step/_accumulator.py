"""Gradient accumulation over one batch, inside a budget. It does not step the optimizer."""

import logging
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from scrimp.distributed._launch import rank_budget
from scrimp.errors import InputError, ScrimpError
from scrimp.memory._allocator import keeping_freed_memory
from scrimp.memory._devices import get_device, is_out_of_memory
from scrimp.memory._foreach import foreach_
from scrimp.memory._sizes import Size, budget_too_small, format_size
from scrimp.memory._workspace import workspace
from scrimp.train_step._hugging_face import HuggingFaceLoss, without_cache
from scrimp.train_step._passes import Loss, Passes, Sums, divisor
from scrimp.train_step._planning import StepPlan, StepPlanner
from scrimp.train_step._replicas import Replicas
from scrimp.train_step._rows import RowBatch
from scrimp.train_step.interception._calls import CannotSplit
from scrimp.train_step.probing._optimizer_cost import trained_by
from scrimp.train_step.probing._probe import OutOfRoom

_log = logging.getLogger("scrimp")


class GradientAccumulator:
    """Sets a model's gradients to those of a batch's mean loss. The arguments are `TrainStep`'s.

    It needs the optimizer only to leave room for its state and its step.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        memory: Size | None,
        loss: Loss | None,
        split: bool,
    ) -> None:
        self._replicas = Replicas(model)
        self._module = module = self._replicas.module
        places = {weight.device for weight in module.parameters()}
        if len(places) != 1:
            raise InputError(
                f"TrainStep needs a model on one device, but this one's parameters are on "
                f"{len(places)}. Move it with model.to(device) first."
            )
        if any(map(nn.parameter.is_lazy, module.parameters())):
            raise InputError("This model has lazy layers. Call it on one small batch first.")
        self.device = device = get_device(places.pop())
        self.budget = budget = rank_budget(memory, device.available_bytes, on_host=device.is_host)
        if memory is None:
            _log.info(f"Budget {format_size(budget)}, 80% of what is available.")
        self._optimizer, self._split = optimizer, split
        self._loss = loss or HuggingFaceLoss(module)
        self._passes = Passes(model, module, self._loss, device, budget)
        self._planner = StepPlanner(module, optimizer, self._passes, device, budget)
        self._found_reason: str | None = None  # why a batch could not be split
        self.plan: StepPlan | None = None

    def __call__(self, batch: Any) -> Tensor:
        """Return the summed loss and its count over all ranks, in one tensor on the device."""
        rows = RowBatch(batch)
        replicas, failure, parts = self._replicas, None, list[Sums]()
        replicas.broadcast_buffers()
        self._passes.begin()
        self._drop_gradients()
        try:
            threads = torch.get_num_threads()
            with replicas.apart(), without_cache(self._module), keeping_freed_memory(threads):
                parts = self._accumulate(rows) if rows.count else []
        except ScrimpError as error:
            failure = error
        own = getattr(failure, "minimum_bytes", 0)
        failed, minimum = replicas.reduce([failure is not None, own], "MAX")
        if failed:
            self._drop_gradients()
            self._passes.undo()
            raise failure if failure and own == minimum else _from_another_rank(int(minimum))

        workspace(self.device.torch).release(to_cache=not self.device.is_host)
        local = torch.zeros(2, dtype=torch.float64, device=self.device.torch)
        for loss, count in parts:
            local[0].add_(loss)
            local[1].add_(count)
        weights, sums = self.weights(), replicas.sum(local)
        # A whole batch's gradients are already those of its own mean loss.
        if len(parts) != 1 or sums is not local:
            scale = (divisor(local[1]) if len(parts) == 1 else 1) / divisor(sums[1])
            grads = [weight.grad for weight in weights if weight.grad is not None]
            scale_gradients(grads, torch.as_tensor(scale))
        replicas.sum_gradients(weights)
        return sums

    def restore_buffers(self) -> None:
        """Undo the last batch's changes to buffers, such as BatchNorm's running statistics."""
        self._passes.snapshot.buffers.restore_values()

    def _accumulate(self, rows: RowBatch) -> list[Sums]:
        """Run each micro-batch, and return its sums. If the plan proves wrong, start again."""
        passes, planner = self._passes, self._planner
        if planner.follow_changes():
            self._found_reason = None
        measured, chunked, stated = self._prepared(rows)
        reason, planner.caution = stated or self._found_reason, 1
        while True:
            guard = self.plan = None
            try:
                self.plan, choice, room = planner.plan(measured, reason, chunked_loss=chunked)
                self._drop_gradients()  # measuring leaves some on weights outside the model
                guard = int(room * planner.caution) if passes.traits.depends_on_values else None
                bounds = pairwise(accumulate(self.plan.micro_batches, initial=0))
                parts = [passes.run(rows, slice(*ends), choice, guard) for ends in bounds]
            except CannotSplit as refusal:
                reason = str(refusal)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error) or self.plan is None:
                    raise
                if guard is None:
                    _log.warning("An allocation failed inside the budget. Splitting further.")
                planner.caution *= max(2, room / max(1, self.plan.parts["working"]))
            else:
                self._found_reason = self._found_reason if stated else reason
                return parts
            self._drop_gradients()
            passes.undo()

    def _prepared(self, rows: RowBatch) -> tuple[RowBatch, bool, str | None]:
        """Return the batch to measure, whether the loss is chunked, and why it cannot be split."""
        loss, reason = self._loss, rows.unsplittable if self._split else "split is False"
        if not isinstance(loss, HuggingFaceLoss):
            return rows, False, reason
        if loss.adds_up is None:
            with suppress(OutOfRoom), self._passes.trying():
                loss.check(self._passes.on_device(rows.rows(slice(0, min(2, rows.count)))))
        if loss.adds_up is False:
            reason = "the model's loss is not a mean over its labels; pass loss= to say what it is"
        return RowBatch(loss.costliest(rows.rows(slice(0, rows.count)))), loss.chunked, reason

    def weights(self) -> list[torch.Tensor]:
        own = (weight for weight in self._module.parameters() if weight.requires_grad)
        return list(dict.fromkeys([*own, *trained_by(self._optimizer)]))

    def _drop_gradients(self) -> None:
        self._module.zero_grad()
        self._optimizer.zero_grad()


def scale_gradients(grads: list[Tensor], scale: Tensor) -> None:
    # On a GPU, one launch covers many tensors only if the factor has their dtype.
    in_fp32 = all(grad.dtype == torch.float32 for grad in grads)
    foreach_("mul_", grads, scale.float() if in_fp32 else scale)


def _from_another_rank(minimum: int) -> ScrimpError:
    if not minimum:
        return ScrimpError("The update failed on another rank. Its own output has the cause.")
    return budget_too_small("Another rank", minimum, None)
