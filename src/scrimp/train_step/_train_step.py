"""`scrimp.TrainStep`: one whole update of any model, inside a budget."""

import logging
import math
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
from scrimp.optim._skipping import report_skipped
from scrimp.sparse._clipping import clip_grad_norm_
from scrimp.train_step._hugging_face import HuggingFaceLoss, without_cache
from scrimp.train_step._passes import Loss, Passes
from scrimp.train_step._planning import StepPlan, StepPlanner
from scrimp.train_step._replicas import Replicas
from scrimp.train_step._rows import RowBatch
from scrimp.train_step.interception._calls import CannotSplit
from scrimp.train_step.probing._optimizer_cost import needs_closure, trained_by
from scrimp.train_step.probing._probe import OutOfRoom

_log = logging.getLogger("scrimp")


class TrainStep:
    """Calling it with a batch makes one update, and returns the mean loss.

    `loss(model, micro_batch)` returns the summed loss and its count. Without it, the model is a
    Hugging Face one and batches hold `labels`. `memory` covers the whole process. The model is
    also called on parts of each new shape of batch, to learn their cost, which leaves no trace.
    Pass `split=False` if rows affect each other, as in a contrastive loss.
    """

    plan: StepPlan | None  # of the last batch
    skipped: int  # updates whose gradient was not finite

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
        self._device = device = get_device(places.pop())
        budget = rank_budget(memory, device.available_bytes, on_host=device.is_host)
        if memory is None:
            _log.info(f"Budget {format_size(budget)}, 80% of what is available.")
        self._optimizer, self._clip_norm = optimizer, clip_norm or math.inf
        self._loss = loss or HuggingFaceLoss(module)
        self._passes = Passes(model, module, self._loss, device, budget)
        self._planner = StepPlanner(module, optimizer, self._passes, device, budget)
        self._split = split
        self._found_reason: str | None = None  # why a batch could not be split
        self.plan, self.skipped, self._skipped_in_a_row = None, 0, 0

    def __call__(self, batch: Any) -> float:
        rows = RowBatch(batch)
        losses = []

        def closure() -> Any:
            losses.append(self._set_gradients(rows))
            return losses[-1][0]

        if needs_closure(self._optimizer):
            self._optimizer.step(closure)
        else:
            closure()
            if self._is_usable(losses[0][1]):
                with torch.autocast(self._device.torch.type, enabled=False):
                    self._optimizer.step()
        torch.clear_autocast_cache()  # if the caller's autocast spans updates, it has old weights
        return losses[0][0]

    def _set_gradients(self, rows: RowBatch) -> tuple[float, float | None]:
        """To those of the mean loss, which is returned with their norm; None if nothing counted."""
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

        workspace(self._device.torch).release()  # the optimizer's step has the room now
        loss, count = replicas.reduce(sums)
        weights = self._weights()
        replicas.sum_gradients(weights)
        if not count:
            return 0.0, None
        with torch.no_grad():
            for weight in weights:
                if weight.grad is not None:
                    weight.grad.div_(count)
        with torch.autocast(self._device.torch.type, enabled=False):
            return loss / count, float(clip_grad_norm_(weights, self._clip_norm))

    def _accumulate(self, rows: RowBatch) -> tuple[float, float]:
        """The summed loss and its count. If the plan proves wrong, start again with another."""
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
                    _log.warning("An allocation failed inside the budget. Trying smaller pieces.")
                planner.caution *= max(2, room / max(1, self.plan.parts["working"]))
            else:
                self._found_reason = self._found_reason if stated else reason
                return sum(loss for loss, _ in parts), sum(count for _, count in parts)
            self._drop_gradients()
            passes.undo()

    def _prepared(self, rows: RowBatch) -> tuple[RowBatch, bool, str | None]:
        """The batch to measure, whether the loss is chunked, and any reason to keep it whole."""
        loss, reason = self._loss, rows.unsplittable if self._split else "split is False"
        if not isinstance(loss, HuggingFaceLoss):
            return rows, False, reason
        if loss.adds_up is None:
            with suppress(OutOfRoom), self._passes.trying():
                loss.check(self._passes.on_device(rows.rows(slice(0, min(2, rows.count)))))
        if loss.adds_up is False:
            reason = "the model's loss is not a mean over its labels; pass loss= to say what it is"
        return RowBatch(loss.costliest(rows.rows(slice(0, rows.count)))), loss.chunked, reason

    def _is_usable(self, norm: float | None) -> bool:
        if norm is None or math.isfinite(norm):
            self._skipped_in_a_row = 0
            return norm is not None
        self._passes.snapshot.buffers.restore_values()
        self.skipped, self._skipped_in_a_row = self.skipped + 1, self._skipped_in_a_row + 1
        way_out = "Lower the learning rate, or check the batches."
        report_skipped("A gradient", self.skipped, self._skipped_in_a_row, way_out)
        return False

    def _weights(self) -> list[torch.Tensor]:
        own = (weight for weight in self._module.parameters() if weight.requires_grad)
        return list(dict.fromkeys([*own, *trained_by(self._optimizer)]))

    def _drop_gradients(self) -> None:
        self._module.zero_grad()
        self._optimizer.zero_grad()


def _from_another_rank(minimum: int) -> ScrimpError:
    if not minimum:
        return ScrimpError("The update failed on another rank. Its own output has the cause.")
    return budget_too_small("Another rank", minimum, None)
