"""Running whole batches inside a budget: planning them, proving a split, and trying again."""

import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from itertools import accumulate, pairwise
from typing import Any, Literal, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from scrimp.distributed._launch import rank_budget
from scrimp.errors import BudgetTooSmall, InputError, ScrimpError
from scrimp.memory._allocator import keeping_freed_memory
from scrimp.memory._devices import Device, get_device, is_out_of_memory
from scrimp.memory._sizes import Size, format_size
from scrimp.memory._workspace import workspace
from scrimp.train_step._choosing import Choice
from scrimp.train_step._hugging_face import HuggingFaceLoss, without_cache
from scrimp.train_step._passes import Loss, Pass, Passes, Result
from scrimp.train_step._planning import StepPlan, StepPlanner
from scrimp.train_step._rows import RowBatch
from scrimp.train_step.interception._calls import CannotSplit
from scrimp.train_step.probing._probe import OutOfRoom
from scrimp.train_step.proving._proof import NoRoomToCheck, SplitProof, Unproven
from scrimp.train_step.restoring._snapshot import buffers_of

Split = bool | Literal["always"]

_log = logging.getLogger("scrimp")


class Budget(NamedTuple):
    device: Device
    nbytes: int

    @staticmethod
    def of(module: nn.Module, memory: Size | None) -> "Budget":
        """Return the budget that `memory` stands for on the device of a model."""
        places = {weight.device for weight in module.parameters()}
        if len(places) != 1:
            raise InputError(
                f"TrainStep needs a model on one device, but this one's parameters are on "
                f"{len(places)}. Move it with model.to(device) first."
            )
        if any(map(nn.parameter.is_lazy, module.parameters())):
            raise InputError("This model has lazy layers. Call it on one small batch first.")
        device = get_device(places.pop())
        nbytes = rank_budget(memory, device.available_bytes, on_host=device.is_host)
        if memory is None:
            _log.info(f"Budget {format_size(nbytes)}, 80% of what is available.")
        return Budget(device, nbytes)


class _Planned(NamedTuple):
    batch: RowBatch
    plan: StepPlan
    choice: Choice
    room: int


class BatchRunner:
    """Runs batches through a loss function, with gradients if it `trains`.

    It needs the optimizer only to leave room for its state and its step.
    """

    def __init__(
        self,
        model: nn.Module,
        module: nn.Module,
        loss: Loss,
        optimizer: Optimizer | None,
        budget: Budget,
        split: Split,
        *,
        trains: bool,
    ) -> None:
        if split not in (True, False, "always"):
            raise InputError(f'split must be True, False or "always", but got {split!r}.')
        self.passes = Passes(model, module, loss, *budget, trains=trains)
        self.planner, self._proof = StepPlanner(self.passes, optimizer), SplitProof(self.passes)
        self._loss, self._optimizer, self._split = loss, optimizer, split
        self._found_reason: str | None = None  # why a batch could not be split
        self._has_warned = False
        self.plan: StepPlan | None = None

    def __call__(self, batches: Sequence[Any]) -> list[Result]:
        """Run every micro-batch of `batches`, and return their results.

        The gradients are those of the summed loss, or of the mean if there is only one result.
        """
        passes = self.passes
        rows = [batch for batch in map(RowBatch, batches) if batch.count]
        self.drop_gradients()
        with (
            without_cache(passes.module),
            keeping_freed_memory(torch.get_num_threads()),
            self.uncompiled(),
        ):
            passes.begin()
            try:
                return self._run(rows)
            except ScrimpError:
                self.planner.forget_costs()
                passes.undo()
                raise
            finally:
                workspace(passes.device.torch).release(to_cache=not passes.device.is_host)

    def drop_gradients(self) -> None:
        if self.passes.trains:
            self.passes.module.zero_grad()
            if self._optimizer:
                self._optimizer.zero_grad()

    @contextmanager
    def uncompiled(self) -> Iterator[None]:
        """Run compiled code eagerly. Measuring and the leaner calls need to see each operation."""
        parts = (
            (*self.passes.module.modules(), self._loss) if "torch._dynamo" in sys.modules else ()
        )
        is_compiled = any(map(_is_compiled, parts))
        if is_compiled and not self._has_warned and self.passes.trains:
            _log.warning("torch.compile is bypassed inside a budget, so the model runs eagerly.")
            self._has_warned = True
        with torch.compiler.set_stance("force_eager") if is_compiled else nullcontext():
            yield

    def _run(self, batches: list[RowBatch]) -> list[Result]:
        """Plan all the batches, and then run them. If a plan proves wrong, start again."""
        passes, planner = self.passes, self.planner
        if planner.follow_changes(self._is_chunked(batches)):
            self._found_reason, self._proof = None, SplitProof(passes)
        reason, lasts = self._found_reason, True
        planner.caution, planner.checks_two_rows = 1, False
        while True:
            self.plan, planned = None, []
            try:
                planned = [self._planned(batch, reason) for batch in batches]
                self.drop_gradients()  # measuring leaves some on weights outside the model
                alone = sum(len(each.plan.micro_batches) for each in planned) == 1
                results = [result for each in planned for result in self._results(each, alone)]
                self._found_reason = reason if lasts else None
                return results
            except CannotSplit as refusal:
                reason, lasts = str(refusal), not isinstance(refusal, Unproven)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error) or not planned:
                    raise
                if not isinstance(error, OutOfRoom):
                    _log.warning("An allocation failed inside the budget. Splitting further.")
                slack = (each.room / max(1, each.plan.parts["working"]) for each in planned)
                planner.caution *= max(2, min(slack))
            self.drop_gradients()
            passes.undo()

    def _planned(self, batch: RowBatch, reason: str | None) -> _Planned:
        """Plan a batch. Raise `CannotSplit` if the plan splits it and that proves inexact."""
        loss, planner = self._loss, self.planner
        reason = (batch.unsplittable if self._split else "split is False") or reason
        is_default = isinstance(loss, HuggingFaceLoss)
        measured = RowBatch(HuggingFaceLoss.costliest(batch.batch)) if is_default else batch
        chunked = isinstance(loss, HuggingFaceLoss) and loss.chunked
        needs_proof = not reason and self._split != "always" and batch.count > 1
        try:
            plan, choice, room = planner.plan(measured, reason, chunked_loss=chunked)
        except BudgetTooSmall:
            if not needs_proof or planner.checks_two_rows:
                raise
            # The minimum has to be that of the plan which a larger budget would get.
            self._proof.check_loss_only(batch)
            if not self._proof.cannot_shorten:
                raise
        else:
            with suppress(NoRoomToCheck):
                if needs_proof and len(plan.micro_batches) > 1:
                    self._proof.check(batch, choice.level)
                return _Planned(batch, plan, choice, room)
            if planner.checks_two_rows:
                raise Unproven("there is no room to check that two rows can be split")
        planner.checks_two_rows = True
        return self._planned(batch, reason)

    def _results(self, planned: _Planned, alone: bool) -> Iterator[Result]:
        batch, self.plan, choice, room = planned
        passes, sizes = self.passes, self.plan.micro_batches
        guard = int(room * self.planner.caution) if passes.traits.depends_on_values else None
        # Every micro-batch starts as the whole batch would have. So buffers that a pass changes,
        # as in spectral norm, change once, and so does a generator that is drawn from once.
        generators = passes.snapshot.generators
        rewinds = len(sizes) > 1 and (self._proof.draws_once_a_batch or passes.dropout_key)
        buffers = buffers_of([passes.module] if len(sizes) > 1 else [])
        state = generators.state() if rewinds else None
        for index, bounds in enumerate(pairwise(accumulate(sizes, initial=0))):
            if index:
                buffers.restore()
            if index and state:
                generators.restore(state)
            how = Pass(batch, slice(*bounds), choice.level, alone, stream=index if state else None)
            yield passes.run(how, choice, guard)

    def _is_chunked(self, batches: list[RowBatch]) -> bool:
        if not isinstance(loss := self._loss, HuggingFaceLoss):
            return False
        if batches and not loss.is_checked():
            two_rows = batches[0].rows([0, batches[0].count - 1])
            with suppress(OutOfRoom), self.passes.trying():
                loss.check(self.passes.on_device(two_rows))
        return loss.chunked


def _is_compiled(part: object) -> bool:
    """`torch.compile` marks a function or a module, and `Module.compile` keeps such a function."""
    own = getattr(part, "__dict__", {})
    functions = (value for value in (part, *own.values()) if callable(value))
    return any("_torchdynamo_orig_callable" in getattr(f, "__dict__", ()) for f in functions)
