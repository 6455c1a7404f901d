"""Dividing the budget for each batch, from the process's memory and the measured cost of passes."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch.optim import Optimizer

from scrimp.distributed._launch import even_split
from scrimp.memory._ledger import Ledger, runtime_estimate
from scrimp.memory._torch_build import build_advice
from scrimp.memory._workspace import workspace
from scrimp.train_step._budget import GAPS, UNLIMITED
from scrimp.train_step._choosing import Choice, Cost, choose
from scrimp.train_step._choosing_pieces import choose_pieces
from scrimp.train_step._costs import Costs
from scrimp.train_step._measuring import Meter
from scrimp.train_step._passes import Passes
from scrimp.train_step._pieces import Pieces
from scrimp.train_step._plan import Constraints, Plan, Refusal, StepPlan
from scrimp.train_step._precision import exact_bytes
from scrimp.train_step._rows import RowBatch
from scrimp.train_step.offloading._streamer import Streaming
from scrimp.train_step.probing._optimizer_cost import (
    OptimizerCost,
    held_bytes,
    optimizer_cost,
    trained_by,
)


class Fit(NamedTuple):
    """A choice, with all that it adds to the peak and the bytes that were left for its tensors."""

    ledger: Ledger
    choice: Choice
    room: int


class StepPlanner:
    """A planner of micro-batches and checkpointing levels that caches the costs it measures."""

    def __init__(self, passes: Passes, meter: Meter, optimizer: Optimizer | None) -> None:
        self._passes = passes
        self._meter = meter
        self._optimizer = optimizer
        self._module = passes.module
        self._device = passes.device
        self._budget = passes.budget
        self._setup: object = None
        self._costs = Costs()
        self._predicted = OptimizerCost(0, 0)
        self._runtime: int | None = None
        self._measured_since = True  # whether a pass was measured since the runtime was

    def start(self) -> None:
        """Begin to plan the batches of one update."""

    def plan(self, batch: RowBatch, constraints: Constraints) -> Plan | Refusal:
        """Return the fastest plan for a batch that fits. Call this with no gradients held."""
        return self._verdict(self._fit_in_memory(batch, constraints), batch, constraints)

    def movable_bytes(self) -> int:
        """Return how much memory offloading everything would free."""
        return 0

    def make_room(
        self, nbytes: int, constraints: Constraints, states: dict[object, int] | None = None
    ) -> None:
        """Offload what is needed to leave `nbytes` free, and room for the `states` of weights."""

    def costliest(self, batch: RowBatch) -> RowBatch:
        """Return a batch of copies of its costliest row, for a model that reads sizes from it."""
        passes = self._passes
        leanest_level = len(passes.levels) - 1

        def cost(row: int) -> float:
            twice = RowBatch(batch.rows([row, row]))  # so that one row counts as a part
            streaming = passes.streaming(1) if passes.must_stream() else None
            found = self._meter.measure(twice, 1, leanest_level, 0, exact=True, streaming=streaming)
            return found.nbytes if found.nbytes < math.inf else 0

        self.forget_costs()
        row = max(batch.extreme_rows(), key=cost)
        return RowBatch(batch.rows([row] * batch.count))

    def follow_changes(self) -> bool:
        """Clear the cached costs if the training setup has changed, and return whether it has."""
        setup = self._current_setup()
        if setup == self._setup:
            return False
        self._setup = setup
        if self._optimizer and self._passes.trains:
            self._predicted = self._optimizer_cost(self._optimizer)
        self.forget_costs()
        if self._device.is_host:
            self._touch_weights()
        return True

    def forget_costs(self) -> None:
        self._costs.clear()

    def _current_setup(self) -> object:
        """Return all but the batch that decides what a pass and a step cost."""
        kind = self._device.torch.type
        modes = [module.training for module in self._module.modules()]
        weights = [(w.requires_grad, self._dtype_of(w)) for w in self._module.parameters()]
        trained = len(trained_by(self._optimizer)) if self._optimizer else None
        autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        return modes, weights, trained, autocast, self._passes.loss.chunked

    def _dtype_of(self, weight: torch.Tensor) -> torch.dtype:
        offloader = self._budget.offloader
        return offloader.dtype_of(weight) if offloader else weight.dtype

    def _touch_weights(self) -> None:
        """A memory-mapped weight is not resident until it is read."""
        offloader = self._budget.offloader
        for weight in self._module.parameters():
            is_offloaded = offloader is not None and offloader.store.holds(weight.detach())
            if not is_offloaded:
                weight.detach().sum()

    def _fit_in_memory(self, batch: RowBatch, constraints: Constraints) -> Fit:
        choose_in = partial(self._choose, batch, constraints)
        if not self._meter.has_kernels:
            choose_in(UNLIMITED)  # a small pass loads the kernels
        fixed = partial(self._fixed, constraints)
        return self._fit(choose_in, fixed, constraints.caution, self._predicted.step_bytes)

    def _fit(
        self,
        choose_in: Callable[[int], Choice],
        fixed: Callable[[], Ledger],
        caution: float,
        step_bytes: int,
    ) -> Fit:
        """Choose in the room that the `fixed` parts leave. The result may be over the budget."""
        ledger = fixed()
        while True:  # measuring may load more kernels, and so leave less room
            room = int(ledger.room / GAPS / caution)
            choice = choose_in(room)
            before = ledger
            ledger = fixed()
            if ledger.parts == before.parts:
                break
        pass_bytes = min(choice.nbytes, UNLIMITED) * GAPS * caution
        working = max(pass_bytes, step_bytes)  # the optimizer steps once the passes have ended
        return Fit(ledger.adding({"working": math.ceil(working)}), choice, room)

    def _verdict(self, fit: Fit, batch: RowBatch, constraints: Constraints) -> Plan | Refusal:
        choice = fit.choice
        if choice.nbytes == math.inf:
            return replace(self._refusal(fit.ledger, constraints), fault=self._meter.last_fault)
        if not fit.ledger.fits:
            return self._refusal(fit.ledger, constraints)
        report = StepPlan(
            micro_batches=tuple(even_split(batch.count, choice.micro_batches)),
            recomputed=tuple(block.name for block in self._passes.levels[choice.level]),
            chunked_loss=self._passes.loss.chunked,
            unsplit_because=constraints.whole_because,
            budget_bytes=self._budget.nbytes,
            parts=dict(fit.ledger.parts),
            cached=tuple(block.name for block in choice.pieces.cached),
            cached_rows=choice.pieces.rows,
            positions=choice.pieces.positions,
        )
        return Plan(choice, fit.room, constraints, report)

    def _refusal(self, ledger: Ledger, constraints: Constraints) -> Refusal:
        profile = self._device.profile
        margin = profile.retry_margin if self._meter.has_kernels else profile.first_retry_margin
        notes = []
        if constraints.whole_because:
            notes.append(f"The batch is not split, because {constraints.whole_because}.")
        if reason := constraints.whole_calls_because:
            notes.append(f"The model cannot take it in parts either, because {reason}.")
        if constraints.whole_rows_because:
            notes.append(f"Each row stays whole, because {constraints.whole_rows_because}.")
        notes += build_advice(on_host=self._device.is_host)
        subject = "This update" if self._passes.trains else "Evaluating this batch"
        return Refusal(subject, ledger, margin, tuple(notes))

    def _fixed(self, constraints: Constraints) -> Ledger:
        """Return the ledger of the parts whose size does not depend on the batch."""
        state = held_bytes(self._optimizer) if self._optimizer else 0
        weights = sum(w.numel() * self._dtype_of(w).itemsize for w in self._module.parameters())
        runtime = self._runtime_bytes(constraints, state + weights)
        ledger = self._budget.ledger.adding(
            {
                "runtime": runtime + self._first_use_bytes(),
                "weights": weights,
                "gradients": self._gradient_bytes(),
                "optimizer": max(state, self._predicted.state_bytes),
            }
        )
        # Each micro-batch starts from a copy of the tensors that a pass changes.
        ledger = ledger.with_reserve().adding({"reserve": self._passes.rollback.copied_bytes})
        outputs = constraints.kept_rows * self._meter.output_bytes
        if outputs:
            ledger = ledger.adding({"outputs": outputs})
        return ledger

    def _runtime_bytes(self, constraints: Constraints, model_bytes: int) -> int:
        """Return what the process holds besides `model_bytes` of weights and optimizer state."""
        # Measuring a GPU is slow. If the process grows there, an allocation fails, and that
        # raises the caution.
        may_have_grown = self._device.is_host or self._measured_since or constraints.caution > 1
        if self._runtime and not may_have_grown:
            return self._runtime
        workspace(self._device.torch).release()
        self._device.release_cached()
        rest = max(0, self._device.held_bytes() - model_bytes + self._offloaded_bytes())
        if rest < constraints.least_runtime:
            self._runtime = constraints.least_runtime
        else:
            name = f"step-{self._device.torch.type}"
            self._runtime = runtime_estimate(name, rest, self._device.profile, self._runtime)
        self._measured_since = False
        return self._runtime

    def _first_use_bytes(self) -> int:
        if self._meter.has_kernels:
            return 0
        return self._device.profile.kernel_bytes(torch.get_num_threads())

    def _gradient_bytes(self) -> int:
        return sum(map(exact_bytes, self._passes.trained_weights()))

    def _optimizer_cost(self, optimizer: Optimizer) -> OptimizerCost:
        return optimizer_cost(optimizer, self._device)

    def _offloaded_bytes(self) -> int:
        """Return the bytes of weights and of optimizer state that are not resident now."""
        return 0

    def _before_measuring(self, constraints: Constraints) -> None:
        """Get ready to run a pass that does not stream its weights."""

    def _choose(self, batch: RowBatch, constraints: Constraints, room: int) -> Choice:
        """Choose how to run the batch in `room` bytes, measuring costs that are not cached."""
        if constraints.leeway:
            return self._choose_pieces(batch, constraints, room, None)
        measure = partial(self._cost, batch, constraints, room)
        levels = self._passes.levels
        most_blocks = max(1, *map(len, levels))
        # The last level has fewer blocks only because they are larger, so no share may fall.
        shares = list(accumulate((len(blocks) / most_blocks for blocks in levels), max))
        return choose(measure, shares, batch.count, room, splittable=constraints.may_split)

    def _choose_pieces(
        self, batch: RowBatch, constraints: Constraints, room: int, streaming: Streaming | None
    ) -> Choice:
        """A batch that may be split goes a row at a time, as not even one has fitted."""
        assert constraints.leeway is not None
        rows = 1 if constraints.may_split else batch.count
        chunks = int(streaming is not None)
        most_blocks = self._passes.level_with_most_blocks
        levels = [most_blocks] if streaming else sorted({0, most_blocks})

        def cost(pieces: Pieces, level: int) -> Cost:
            measure = partial(self._measure_on_fakes, batch, rows, level, streaming, pieces)
            return self._costs.of(batch, rows, level, chunks, measure, pieces)

        pieces, level, found = choose_pieces(cost, constraints.leeway, levels, room)
        return Choice(
            batch.count // rows,
            level,
            found.nbytes,
            found.burst,
            chunks=chunks,
            saved_bytes=found.saved_bytes,
            pieces=pieces,
        )

    def _measure_on_fakes(
        self, batch: RowBatch, rows: int, level: int, streaming: Streaming | None, pieces: Pieces
    ) -> Cost:
        self._measured_since = True
        measure = partial(
            self._meter.measure, batch, rows, level, exact=True, streaming=streaming, pieces=pieces
        )
        cost = measure(0)
        if cost.nbytes == math.inf:  # the model needs real values
            return measure(self._budget.room_for_tensors())
        return cost

    def _cost(
        self, batch: RowBatch, constraints: Constraints, room: int, rows: int, level: int
    ) -> Cost:
        measure = partial(self._measure, batch, constraints, room, rows, level)
        return self._costs.of(batch, rows, level, 0, measure)

    def _measure(
        self, batch: RowBatch, constraints: Constraints, room: int, rows: int, level: int
    ) -> Cost:
        self._before_measuring(constraints)
        self._measured_since = True
        is_smallest = rows == 1 or not constraints.may_split  # so a refusal would state its cost
        measure_in = partial(self._meter.measure, batch, rows, level, exact=is_smallest)
        self._device.release_cached()
        first_use = self._first_use_bytes()
        free = self._budget.room_for_tensors(first_use + self._gradient_bytes())
        if not constraints.may_split:
            # An unsplit batch takes as long as an update, so try fake tensors first.
            cost = measure_in(0)
            is_too_large = min(free, room + first_use) < cost.nbytes < math.inf
            if is_too_large:
                return cost
        return measure_in(free)
