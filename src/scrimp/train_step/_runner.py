"""Running whole batches inside a budget: planning them, proving a split, and trying again."""

import logging
import operator
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any, Literal, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from scrimp.errors import BudgetTooSmall, InputError, ScrimpError
from scrimp.memory._allocator import keeping_freed_memory
from scrimp.memory._devices import is_out_of_memory
from scrimp.memory._overrun import reporting_overruns
from scrimp.memory._sizes import format_size
from scrimp.memory._workspace import workspace
from scrimp.memory.storage._store import Store
from scrimp.train_step._budget import Budget
from scrimp.train_step._choosing import Choice
from scrimp.train_step._hugging_face import HuggingFaceLoss, without_cache
from scrimp.train_step._passes import Loss, Pass, Passes, Result
from scrimp.train_step._planning import StepPlan, StepPlanner
from scrimp.train_step._precision import exact_bytes
from scrimp.train_step._rows import RowBatch
from scrimp.train_step.interception._calls import CannotSplit, Unproven
from scrimp.train_step.offloading._gradients import OffloadedGradient
from scrimp.train_step.offloading._offloader import Offloader
from scrimp.train_step.offloading._planner import OffloadPlanner
from scrimp.train_step.offloading._streamed_blocks import CannotChunk
from scrimp.train_step.probing._probe import OutOfRoom
from scrimp.train_step.proving._proof import SplitProof
from scrimp.train_step.proving._structure import NewPath, StructureProof
from scrimp.train_step.restoring._model_state import ModelState
from scrimp.train_step.restoring._snapshot import replaced
from scrimp.train_step.restoring._values import UncopiedTensor

Split = bool | Literal["always"]

_log = logging.getLogger("scrimp")


class _Planned(NamedTuple):
    batch: RowBatch
    plan: StepPlan
    choice: Choice
    room: int


class _Proofs(NamedTuple):
    """A split has to pass both tests. So do blocks that take their rows in chunks."""

    numbers: SplitProof
    structure: StructureProof
    chunk_numbers: SplitProof
    chunk_structure: StructureProof

    @staticmethod
    def of(passes: Passes) -> "_Proofs":
        return _Proofs(
            SplitProof(passes),
            StructureProof(passes),
            SplitProof(passes, of_chunks=True),
            StructureProof(passes),
        )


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
        (device, nbytes, offloader, suggests_offload), self.store = budget, budget.store
        self.passes = passes = Passes(model, module, loss, device, nbytes, offloader, trains=trains)
        # `DistributedDataParallel` keeps a buffer for every gradient, so streaming would not help.
        can_stream = model is module
        self.planner = (
            OffloadPlanner(passes, offloader, can_stream=can_stream)
            if offloader
            else StepPlanner(passes, optimizer)
        )
        self._suggests_offload = suggests_offload and can_stream and not offloader
        self._proofs = _Proofs.of(passes)
        self._traffic = 0, 0  # the offload file's counts when the last passes began
        self._loss, self._optimizer, self._split = loss, optimizer, split
        self._found_reason: str | None = None  # why a batch could not be split
        self._has_warned = False
        self._has_sought_costliest = False  # in this update
        self.plan: StepPlan | None = None

    def __call__(self, batches: Sequence[Any]) -> list[Result]:
        """Run every micro-batch of `batches`, and return their results.

        The gradients are those of the summed loss, or of the mean if there is only one result.
        """
        passes = self.passes
        rows = [batch for batch in map(RowBatch, batches) if batch.count]
        self.drop_gradients()
        with (
            reporting_overruns(passes.device, passes.budget),
            without_cache(passes.module),
            keeping_freed_memory(torch.get_num_threads()),
            self.uncompiled(),
        ):
            try:
                return self._run_guarded(rows)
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
            for gradient in self.offloaded_gradients():
                gradient.clear()

    def offloaded_gradients(self) -> list[OffloadedGradient]:
        offloader = self.passes.offloader
        return list(filter(None, offloader.gradients.values())) if offloader else []

    def plan_with_traffic(self) -> StepPlan | None:
        """Return the last plan, with the bytes read and written since its passes began."""
        read, written = map(operator.sub, self._traffic_now(), self._traffic)
        return self.plan and replace(self.plan, read_bytes=read, written_bytes=written)

    def _traffic_now(self) -> tuple[int, int]:
        file = self.passes.offloader and self.passes.offloader.store.file
        return (file.read_bytes, file.written_bytes) if file else (0, 0)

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

    def _run_guarded(self, batches: list[RowBatch]) -> list[Result]:
        while True:
            self.passes.begin()
            try:
                return self._run(batches)
            except UncopiedTensor:
                self.planner.forget_costs()
                self.drop_gradients()
                self.passes.undo()

    def _run(self, batches: list[RowBatch]) -> list[Result]:
        """Plan all the batches, and then run them. If a plan proves wrong, start again."""
        passes, planner = self.passes, self.planner
        if planner.follow_changes(self._is_chunked(batches)):
            self._found_reason = None
            self._proofs = _Proofs.of(passes)
            planner.may_chunk = bool(self._split)
        reason, lasts = self._found_reason, True
        planner.caution = 1
        self._has_sought_costliest = False
        while True:
            self.plan, planned = None, []
            planner.start()
            try:
                planned = [self._planned(batch, reason) for batch in batches]
                if len({bool(each.choice.chunks) for each in planned}) > 1:  # all must stream
                    planned = [self._planned(batch, reason) for batch in batches]
                self._traffic = self._traffic_now()
                self.drop_gradients()  # measuring leaves some on weights outside the model
                alone = sum(len(each.plan.micro_batches) for each in planned) == 1
                results = [result for each in planned for result in self._results(each, alone)]
                self._found_reason = reason if lasts else None
                return results
            except NewPath:
                pass
            except CannotChunk:
                planner.may_chunk = False
            except CannotSplit as refusal:
                reason, lasts = str(refusal), not isinstance(refusal, Unproven)
                planner.caution = 1  # it was for rows that were not measured, and now all are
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
        loss, proofs = self._loss, self._proofs
        reason = (batch.unsplittable if self._split else "split is False") or reason
        measured = (
            RowBatch(loss.costliest(batch.batch)) if isinstance(loss, HuggingFaceLoss) else batch
        )
        chunked = isinstance(loss, HuggingFaceLoss) and loss.chunked
        needs_proof = not reason and self._split != "always" and batch.count > 1
        try:
            plan, choice, room = self._plan(measured, reason, chunked)
        except BudgetTooSmall as refusal:
            if needs_proof:
                # The minimum has to be that of the plan which a larger budget would get.
                proofs.structure.check(batch)
                proofs.numbers.check_loss_only(batch)
            raise self._with_advice(refusal, measured, reason, chunked) from None
        proofs.structure.find_dropout_layouts(batch)
        try:
            if choice.chunks > 1:
                proofs.chunk_numbers.check(batch, choice)
        except CannotSplit:
            raise CannotChunk from None
        if needs_proof and choice.micro_batches > 1 and proofs.numbers.check(batch, choice):
            proofs.structure.expire()  # its rows differ in a new way, or it is time
        return _Planned(batch, plan, choice, room)

    def _plan(
        self, batch: RowBatch, reason: str | None, chunked: bool
    ) -> tuple[StepPlan, Choice, int]:
        """Costs are those of a batch's first rows. A refusal has to hold for its costliest."""
        planner = self.planner
        try:
            return planner.plan(batch, reason, chunked_loss=chunked)
        except BudgetTooSmall:
            has_unequal_rows = self.passes.traits.depends_on_values and batch.count > 1
            if reason or not has_unequal_rows:
                raise
        if not self._has_sought_costliest:  # caution only stood in for the rows not measured
            self._has_sought_costliest = True
            planner.caution = 1
        return planner.plan(planner.costliest(batch), reason, chunked_loss=chunked)

    def _with_advice(
        self, refusal: BudgetTooSmall, batch: RowBatch, reason: str | None, chunked: bool
    ) -> BudgetTooSmall:
        """Add the minimum that `offload=` would give, if that is lower."""
        passes, minimum = self.passes, refusal.minimum_bytes
        offloader = Offloader(passes.module, Store(passes.device, None))
        offloader.optimizer = self._optimizer
        if self._suggests_offload and offloader.weights() and sys.platform == "linux":
            with replaced(passes, "offloader", offloader), suppress(InputError, CannotSplit):
                planner = OffloadPlanner(passes, offloader)
                minimum = planner.minimum(batch, reason, chunked)
        if minimum >= refusal.minimum_bytes:
            return refusal
        advice = f"With offload=, a folder on a disk, it needs {format_size(minimum)}."
        return BudgetTooSmall(f"{refusal}\n{advice}", refusal.minimum_bytes)

    def _results(self, planned: _Planned, alone: bool) -> Iterator[Result]:
        _, self.plan, choice, room = planned
        passes = self.passes
        guard = int(room * self.planner.caution) if passes.traits.depends_on_values else None

        def unborn() -> int:
            """Return the bytes of the gradients that a pass will make. The room excludes them."""
            held = sum(exact_bytes(w) for w in passes.trained_weights() if w.grad is not None)
            return max(0, planned.plan.parts.get("gradients", 0) - held)

        traced = self._traced(planned)
        for how in self._micro_batches(planned, alone):
            result = passes.run(how, choice, guard and guard + unborn())
            if self._proofs.structure.lacks_dropout_layouts(planned.batch):
                raise NewPath  # a rate has risen from 0 since the batch was measured
            for proof, was_traced in traced.items():
                proof.follow(result.path, was_traced=was_traced)
            yield result

    def _traced(self, planned: _Planned) -> dict[StructureProof, bool]:
        """Check the structure of a batch that is about to run. Return which proofs traced it.

        This cannot be done sooner, as the update's earlier batches may change the branch it takes.
        """
        batch, choice, proofs = planned.batch, planned.choice, self._proofs
        traced = {}
        if choice.micro_batches > 1 and self._split != "always":
            traced[proofs.structure] = proofs.structure.check(batch)
        if choice.chunks > 1 and self._split != "always":
            blocks = self.passes.levels[choice.level]
            try:
                traced[proofs.chunk_structure] = proofs.chunk_structure.check(batch, blocks)
            except CannotSplit:
                raise CannotChunk from None
        return traced

    def _micro_batches(self, planned: _Planned, alone: bool) -> Iterator[Pass]:
        """Yield each pass, with the model as the whole batch would have found it.

        So buffers that a pass changes, as in spectral norm, change once, and so does a generator
        that is drawn from once.
        """
        batch, plan, choice, _ = planned
        passes = self.passes
        whole = Pass(batch, slice(0, batch.count), choice.level, alone, chunks=choice.chunks)
        if len(plan.micro_batches) == 1:
            yield whole
            return
        is_proven = self._split != "always"
        generators = passes.snapshot.generators
        model_state = ModelState(passes.snapshot.modules)
        state = generators.state()
        for index, bounds in enumerate(pairwise(accumulate(plan.micro_batches, initial=0))):
            if index and is_proven:
                model_state.restore()
                generators.restore(state)
            elif index:  # attributes may be tallies, and only torch's draws for each row are known
                model_state.restore_buffers()
                generators.restore(state, only_torchs=True)
            yield whole._replace(span=slice(*bounds), stream=None if is_proven else index)

    def _is_chunked(self, batches: list[RowBatch]) -> bool:
        if not isinstance(loss := self._loss, HuggingFaceLoss):
            return False
        if batches and not loss.is_checked():
            two_rows = batches[0].rows([0, batches[0].count - 1])
            passes = self.passes
            guard, streams = passes.snapshot.guard, passes.must_stream()
            with suppress(OutOfRoom), passes.trying(), guard, passes.streaming(streams):
                loss.check(passes.on_device(two_rows))
            guard.finish_pass()
        return loss.chunked


def _is_compiled(part: object) -> bool:
    """`torch.compile` marks a function or a module, and `Module.compile` keeps such a function."""
    own = getattr(part, "__dict__", {})
    functions = (value for value in (part, *own.values()) if callable(value))
    return any("_torchdynamo_orig_callable" in getattr(f, "__dict__", ()) for f in functions)
