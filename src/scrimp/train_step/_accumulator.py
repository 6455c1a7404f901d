"""Gradient accumulation over one batch, inside a budget. It does not step the optimizer."""

import logging
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from scrimp.distributed._launch import rank_budget
from scrimp.errors import InputError, ScrimpError
from scrimp.memory._allocator import keeping_freed_memory
from scrimp.memory._devices import get_device, is_out_of_memory
from scrimp.memory._sizes import Size, budget_too_small, format_size
from scrimp.memory._workspace import workspace
from scrimp.train_step._hugging_face import HuggingFaceLoss, without_cache
from scrimp.train_step._passes import Loss, Passes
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
        budget = rank_budget(memory, device.available_bytes, on_host=device.is_host)
        if memory is None:
            _log.info(f"Budget {format_size(budget)}, 80% of what is available.")
        self._optimizer, self._split = optimizer, split
        self._loss = loss or HuggingFaceLoss(module)
        self._passes = Passes(model, module, self._loss, device, budget)
        self._planner = StepPlanner(module, optimizer, self._passes, device, budget)
        self._found_reason: str | None = None  # why a batch could not be split
        self.plan: StepPlan | None = None

    def __call__(self, batch: Any) -> float | None:
        """Return the mean loss over all ranks, or None if the batch has no term to average."""
        rows = RowBatch(batch)
        replicas, failure, sums = self._replicas, None, (0.0, 0.0)
        replicas.broadcast_buffers()
        self._passes.begin()
        self._drop_gradients()
        try:
            threads = torch.get_num_threads()
            with replicas.apart(), without_cache(self._module), keeping_freed_memory(threads):
                sums = self._accumulate(rows) if rows.count else sums
        except ScrimpError as error:
            failure = error
        own = getattr(failure, "minimum_bytes", 0)
        failed, minimum = replicas.reduce([failure is not None, own], "MAX")
        if failed:
            self._drop_gradients()
            self._passes.undo()
            raise failure if failure and own == minimum else _from_another_rank(int(minimum))

        workspace(self.device.torch).release()  # the optimizer's step has the room now
        loss, count = replicas.reduce(sums)
        weights = self.weights()
        replicas.sum_gradients(weights)
        if not count:
            return None
        with torch.no_grad():
            for weight in weights:
                if weight.grad is not None:
                    weight.grad.div_(count)
        return loss / count

    def restore_buffers(self) -> None:
        """Undo the last batch's changes to buffers, such as BatchNorm's running statistics."""
        self._passes.snapshot.buffers.restore_values()

    def _accumulate(self, rows: RowBatch) -> tuple[float, float]:
        """Return the summed loss and its count. If the plan proves wrong, replan and restart."""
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
                return sum(loss for loss, _ in parts), sum(count for _, count in parts)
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


def _from_another_rank(minimum: int) -> ScrimpError:
    if not minimum:
        return ScrimpError("The update failed on another rank. Its own output has the cause.")
    return budget_too_small("Another rank", minimum, None)
