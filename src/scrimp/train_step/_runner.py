"""Running whole batches inside a budget: planning them, proving the plans, and trying again."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from scrimp.errors import BudgetTooSmall, InputError, ScrimpError
from scrimp.memory._allocator import keeping_freed_memory
from scrimp.memory._devices import is_out_of_memory
from scrimp.memory._overrun import reporting_overruns
from scrimp.memory._sizes import format_size
from scrimp.memory._workspace import workspace
from scrimp.memory.storage._store import Store
from scrimp.train_step._budget import UNLIMITED, Budget
from scrimp.train_step._choosing_pieces import Leeway
from scrimp.train_step._compiled import has_compiled_code
from scrimp.train_step._following import follow_plan
from scrimp.train_step._generating import Generation
from scrimp.train_step._hugging_face import without_cache
from scrimp.train_step._losses import Loss, Result
from scrimp.train_step._measuring import Meter
from scrimp.train_step._passes import NO_KEY, Key, Passes, RowLayout
from scrimp.train_step._pieces import WholeCalls, WholeRows
from scrimp.train_step._plan import Constraints, Plan, Refusal, StepPlan
from scrimp.train_step._planning import StepPlanner
from scrimp.train_step._rows import RowBatch
from scrimp.train_step._trials import on_two_rows
from scrimp.train_step.interception._calls import CannotSplit, Unproven
from scrimp.train_step.offloading._gradients import OffloadedGradient
from scrimp.train_step.offloading._offloader import Offloader
from scrimp.train_step.offloading._planner import OffloadPlanner
from scrimp.train_step.offloading._streamed_blocks import CannotChunk
from scrimp.train_step.offloading._streamer import Streamer
from scrimp.train_step.probing._probe import OutOfRoom
from scrimp.train_step.proving._proofs import Proofs
from scrimp.train_step.proving._structure import NewPath
from scrimp.train_step.restoring._values import UncopiedTensor

Split = bool | Literal["always"]

_log = logging.getLogger("scrimp")
_LEAST_TIGHTENING = 2  # of the caution after a failed allocation, so that few attempts are wasted


class _Job(NamedTuple):
    """One of the batches of an update."""

    number: int  # among those that the caller gave
    batch: RowBatch
    weight: float | None


class BatchRunner:
    """Runs batches through a loss, with gradients if it `trains`.

    It needs the optimizer only to leave room for its state and its step.

    Attributes:
        module: The model without any wrapper.
        plan: How the last batch was run.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: Loss,
        optimizer: Optimizer | None,
        budget: Budget,
        split: Split,
        layout: RowLayout | None = None,
        *,
        trains: bool,
    ) -> None:
        if split not in (True, False, "always"):
            raise InputError(f'split must be True, False or "always", but got {split!r}.')
        self._passes = Passes(model, loss, budget, layout, trains=trains)
        self.module = self._passes.module
        self.budget = budget
        self.store = budget.store
        self.plan: StepPlan | None = None
        self._optimizer = optimizer
        self._split = split
        # `DistributedDataParallel` keeps a buffer for every gradient, so streaming would not help.
        self._can_stream = model is self.module
        self._meter = Meter(self._passes)
        self._planner = self._new_planner()
        self._proofs = self._new_proofs()
        self._constraints = Constraints(least_runtime=budget.planned_runtime)
        self._lasting_reason: str | None = None  # why no batch of this setup can be split
        self._traffic = 0, 0  # the store's counts when the last passes began
        self._has_warned = False
        self._has_sought_costliest = False  # in this update

    def __call__(
        self,
        batches: Sequence[Any],
        key: Key = NO_KEY,
        *,
        weights: Sequence[float] | None = None,
        kept_rows: int = 0,
    ) -> list[Result]:
        """Run every micro-batch of `batches`, and return their results.

        The gradients are those of the summed loss, or of the mean if there is only one result.
        With `weights`, each batch's gradient is multiplied by its own, and the results count rows.
        `kept_rows` is as for `Constraints`.
        """
        jobs = _jobs(batches, weights)
        device = self.budget.device
        self.drop_gradients()
        with (
            reporting_overruns(device, self.budget.nbytes),
            without_cache(self.module),
            keeping_freed_memory(torch.get_num_threads()),
            self._uncompiled(),
        ):
            try:
                return self._run_from_snapshot(jobs, key, kept_rows)
            except ScrimpError:
                self._planner.forget_costs()
                self._passes.rollback.undo()
                raise
            finally:
                workspace(device.torch).release(to_cache=not device.is_host)

    def generate(self, inputs: dict[str, Any]) -> Any:
        """Return what a Hugging Face model's `generate(**inputs)` would."""
        with self._uncompiled():
            proof = self._proofs.positions if self._split else None
            generation = Generation(self._passes, self._meter, proof, inputs)
            return generation.run(self._planner, self._constraints)

    def summed(self, results: list[Result]) -> Tensor:
        """Return the sum of the losses and the sum of the counts, in one tensor on the device."""
        sums = torch.zeros(2, dtype=torch.float64, device=self.budget.device.torch)
        for result in results:
            sums[0].add_(result.loss)
            sums[1].add_(result.terms)
        return sums

    def follow_changes(self) -> None:
        """Forget what is known of the model if its setup has changed, and predict its state."""
        if self._planner.follow_changes():
            self._lasting_reason = None
            self._proofs = self._new_proofs()
            self._constraints = replace(self._constraints, may_chunk=bool(self._split))

    def make_room(self, nbytes: int, states: dict[object, int] | None = None) -> None:
        """Offload what is needed to leave `nbytes` free, and room for the `states` of weights."""
        if self.budget.offloader:
            self.budget.offloader.begin()
        self._planner.make_room(nbytes, self._constraints, states)
        self.budget.device.release_cached()

    def offload_for_good(self) -> None:
        """Offload all that can be, and keep it so, to leave room for another model."""
        if self.budget.offloader:
            self.make_room(UNLIMITED)
            self.budget.offloader.keep_away()

    def trained_weights(self) -> list[Tensor]:
        return self._passes.trained_weights()

    def offloaded_gradients(self) -> list[OffloadedGradient]:
        """Return those that have been given a value."""
        offloader = self.budget.offloader
        if offloader is None:
            return []
        return [gradient for gradient in offloader.gradients.values() if gradient]

    def drop_gradients(self) -> None:
        if not self._passes.trains:
            return
        self.module.zero_grad()
        if self._optimizer:
            self._optimizer.zero_grad()
        for gradient in self.offloaded_gradients():
            gradient.clear()

    def restore_buffers(self) -> None:
        """Put the model's buffers back as they were before the last update."""
        self._passes.snapshot.state.restore_buffers()

    def plan_with_traffic(self) -> StepPlan | None:
        """Return the last plan, with the bytes read and written since its passes began."""
        if self.plan is None:
            return None
        read_before, written_before = self._traffic
        read, written = self._traffic_now()
        streamer = self._passes.streamer
        return replace(
            self.plan,
            disk_bytes=self.plan.disk_bytes + (streamer.product_bytes if streamer else 0),
            read_bytes=read - read_before,
            written_bytes=written - written_before,
        )

    def _new_planner(self) -> StepPlanner:
        streamer = self._passes.streamer
        if streamer:
            return OffloadPlanner(self._passes, self._meter, streamer, can_stream=self._can_stream)
        return StepPlanner(self._passes, self._meter, self._optimizer)

    def _new_proofs(self) -> Proofs:
        return Proofs(self._passes, self._meter, is_trusted=self._split == "always")

    def _traffic_now(self) -> tuple[int, int]:
        return self.store.read_bytes, self.store.written_bytes

    @contextmanager
    def _uncompiled(self) -> Iterator[None]:
        """Run compiled code eagerly. Measuring and the leaner calls need to see each operation."""
        if not has_compiled_code(self.module, self._passes.loss.function):
            yield
            return
        if self._passes.trains and not self._has_warned:
            _log.warning("torch.compile is bypassed inside a budget, so the model runs eagerly.")
            self._has_warned = True
        with torch.compiler.set_stance("force_eager"):
            yield

    def _run_from_snapshot(self, jobs: list[_Job], key: Key, kept_rows: int) -> list[Result]:
        """Start again, from a fuller snapshot, whenever a pass changes a tensor that it lacks."""
        passes = self._passes
        while True:
            passes.begin(key)
            try:
                if jobs:
                    passes.loss.prepare(partial(on_two_rows, passes, jobs[0].batch))
                self.follow_changes()
                return self._run_until_it_holds(jobs, kept_rows)
            except UncopiedTensor:
                self._planner.forget_costs()
                self.drop_gradients()
                passes.rollback.undo()

    def _run_until_it_holds(self, jobs: list[_Job], kept_rows: int) -> list[Result]:
        """Plan all the batches and run them. A plan that proves wrong tightens the constraints."""
        self._constrain(whole_because=self._lasting_reason, caution=1, kept_rows=kept_rows)
        self._constrain(whole_calls_because=None, whole_rows_because=None)
        self._has_sought_costliest = False
        lasting_reason = self._lasting_reason
        while True:
            self.plan = None
            self._planner.start()
            plans: list[Plan] = []
            try:
                plans = [self._proven_plan(job.batch) for job in jobs]
                only_some_stream = len({plan.choice.chunks > 0 for plan in plans}) > 1
                if only_some_stream:  # the planner now knows that they all must
                    plans = [self._proven_plan(job.batch) for job in jobs]
                results = self._run(jobs, plans)
            except NewPath:
                pass  # the next attempt traces it
            except CannotChunk:
                self._constrain(may_chunk=False)
            except WholeCalls as obstacle:
                self._constrain(whole_calls_because=str(obstacle))
            except WholeRows as obstacle:
                self._constrain(whole_rows_because=str(obstacle))
            except CannotSplit as obstacle:
                # The caution was for rows that were not measured, and now all are.
                self._constrain(whole_because=str(obstacle), caution=1)
                lasting_reason = None if isinstance(obstacle, Unproven) else str(obstacle)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error) or not plans:
                    raise
                if not isinstance(error, OutOfRoom):
                    _log.warning("An allocation failed inside the budget. Splitting further.")
                # A factor within the headroom would only give the same plans again.
                factor = max(_LEAST_TIGHTENING, min(plan.headroom for plan in plans))
                self._constrain(caution=self._constraints.caution * factor)
            else:
                self._lasting_reason = lasting_reason
                return results
            self.drop_gradients()
            self._passes.rollback.undo()

    def _constrain(self, **changes: Any) -> None:
        self._constraints = replace(self._constraints, **changes)

    def _constraints_for(self, batch: RowBatch) -> Constraints:
        own_reason = batch.unsplittable or self._passes.loss.whole_because
        if not self._split:
            own_reason = "split is False"
        if own_reason:
            return replace(self._constraints, whole_because=own_reason)
        return self._constraints

    def _proven_plan(self, batch: RowBatch) -> Plan:
        """Plan a batch. Raise `CannotSplit` if the plan splits it and that proves inexact."""
        measured = self._passes.loss.costliest(batch)
        constraints = self._constraints_for(batch)
        verdict = self._planner.plan(measured, constraints)
        has_unequal_rows = self._passes.traits.depends_on_values and measured.count > 1
        if isinstance(verdict, Refusal) and constraints.may_split and has_unequal_rows:
            # Costs are those of a batch's first rows. A refusal has to hold for its costliest.
            if not self._has_sought_costliest:  # caution only stood in for the rows not measured
                self._has_sought_costliest = True
                self._constrain(caution=1)
            verdict = self._planner.plan(self._planner.costliest(measured), self._constraints)
        if isinstance(verdict, Refusal):
            self._proofs.check_refusal(batch, constraints)
            verdict = self._plan_in_pieces(batch, measured, verdict)
        self._proofs.check_numbers(batch, verdict)
        return verdict

    def _plan_in_pieces(self, batch: RowBatch, measured: RowBatch, refusal: Refusal) -> Plan:
        """Divide the model's calls, which costs a forward pass, or else raise the lower refusal."""
        constraints = self._constraints_for(batch)
        leeway = self._proofs.leeway(batch, constraints) if self._split else None
        if leeway:
            verdict = self._planner.plan(measured, replace(constraints, leeway=leeway))
            if isinstance(verdict, Plan):
                return verdict
            refusal = min(refusal, verdict, key=lambda each: each.ledger.total)
        if refusal.fault is None:
            raise self._with_advice(
                refusal, measured, Constraints(constraints.whole_because), leeway
            )
        if constraints.may_split and batch.count > 1:
            raise Unproven(f"a pass over 1 of its rows fails ({refusal.fault})")
        raise ScrimpError(
            f"No pass over this batch fits in {format_size(self.budget.nbytes)}, and a pass on "
            f"fake tensors failed ({refusal.fault}). Try a larger budget."
        )

    def _with_advice(
        self, refusal: Refusal, batch: RowBatch, constraints: Constraints, leeway: Leeway | None
    ) -> BudgetTooSmall:
        """Add the minimum that `offload=` would give, if that is lower."""
        budget = self.budget
        if budget.offloader or not budget.suggests_offload or not self._can_stream:
            return refusal.error()
        offloader = Offloader(self.module, Store(budget.device, None), self._optimizer)
        minimum = refusal.minimum_bytes
        if offloader.weights() or leeway:
            # The optimizer or the model may be one that cannot stream.
            with suppress(InputError, CannotSplit, WholeCalls, WholeRows):
                planner = OffloadPlanner(self._passes, self._meter, Streamer(offloader))
                for bounds in dict.fromkeys([None, leeway]):
                    found = planner.minimum(batch, replace(constraints, leeway=bounds))
                    minimum = min(minimum, found)
        if minimum >= refusal.minimum_bytes:
            return refusal.error()
        return refusal.error(f"With offload=, a folder on a disk, it needs {format_size(minimum)}.")

    def _run(self, jobs: list[_Job], plans: list[Plan]) -> list[Result]:
        self._traffic = self._traffic_now()
        self.drop_gradients()  # measuring leaves some on weights outside the model
        is_one_pass = sum(len(plan.spans) for plan in plans) == 1
        results = []
        for job, plan in zip(jobs, plans, strict=True):
            self.plan = plan.report
            traced = self._proofs.check_structure(job.batch, plan)
            if plan.choice.chunks or plan.choice.pieces:  # such passes are measured on fake tensors
                self._meter.note_real_pass()
            for result in follow_plan(
                self._passes,
                plan,
                job.batch,
                job.weight,
                averages=is_one_pass,
                is_proven=self._split != "always",
            ):
                self._proofs.check_path(job.batch, result, traced)
                results.append(result._replace(batch_index=job.number))
        return results


def _jobs(batches: Sequence[Any], weights: Sequence[float] | None) -> list[_Job]:
    """Return the batches that have rows."""
    jobs = []
    for number, batch in enumerate(map(RowBatch, batches)):
        weight = None if weights is None else weights[number]
        if batch.count:
            jobs.append(_Job(number, batch, weight))
    return jobs
