"""Dividing the budget for each batch, from the process's memory and the measured cost of passes."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch.optim import Optimizer

from scrimp.distributed._launch import even_split
from scrimp.errors import BudgetTooSmall, ScrimpError
from scrimp.memory._sizes import MIB, budget_too_small, format_size, round_up, where_it_goes
from scrimp.memory._torch_build import build_advice
from scrimp.memory._workspace import workspace
from scrimp.planner._estimates import stable_estimate
from scrimp.train_step._choosing import Choice, Cost, choose
from scrimp.train_step._passes import GAPS, Passes
from scrimp.train_step._precision import exact_bytes
from scrimp.train_step._rows import RowBatch, RowShape
from scrimp.train_step.interception._calls import Unproven
from scrimp.train_step.probing._optimizer_cost import held_bytes, optimizer_cost, trained_by

_STEP = 16 * MIB  # the size of the process is rounded up to a multiple of this
_CLOSE_ENOUGH = 0.75  # a shape at least this share of a measured shape's size reuses its costs
_MOST_SHAPES = 256

_Key = tuple[int, int, bool, int]  # the rows, the level, whether that is all rows, and the chunks


@dataclass(frozen=True)
class StepPlan:
    """How `TrainStep` ran its last batch. `str(plan)` gives a one-line summary.

    Attributes:
        micro_batches: The number of rows in each micro-batch.
        recomputed: The names of the blocks that used activation checkpointing.
        chunked_loss: Whether the loss was computed in chunks, without holding all the logits.
        unsplit_because: Why the batch could not be split, or None if splitting was allowed.
        budget_bytes: The memory budget of this process, in bytes.
        parts: The bytes that each part adds to the predicted peak. The keys are "runtime",
            "weights", "gradients", "optimizer", "reserve" and "working".
        offloaded: The bytes of "weights", "gradients", "optimizer" and "activations" that are kept
            outside the budget. A kind with none is left out.
        chunks: The number of chunks of rows in which each block took a micro-batch.
        disk_bytes: The space that the offloaded tensors need in the offload folder.
        read_bytes: The bytes that the update read from that folder.
        written_bytes: The bytes that it wrote there.
    """

    micro_batches: tuple[int, ...]
    recomputed: tuple[str, ...]
    chunked_loss: bool
    unsplit_because: str | None
    budget_bytes: int
    parts: dict[str, int]
    offloaded: dict[str, int] = field(default_factory=dict)
    chunks: int = 1
    disk_bytes: int = 0
    read_bytes: int = 0
    written_bytes: int = 0

    @property
    def predicted_peak_bytes(self) -> int:
        """The predicted peak memory of the update in bytes, which is the sum of `parts`."""
        return sum(self.parts.values())

    def __str__(self) -> str:
        kinds = ", ".join(f"{kind} {format_size(size)}" for kind, size in self.offloaded.items())
        offloaded = (
            f"; offloaded: {kinds}; {format_size(self.disk_bytes)} on disk, "
            f"{format_size(self.read_bytes)} read and {format_size(self.written_bytes)} written"
        )
        return (
            f"{len(self.micro_batches)} micro-batches of up to {max(self.micro_batches)} rows, "
            f"{len(self.recomputed)} blocks recomputed"
            f"{f' in {self.chunks} chunks' if self.chunks > 1 else ''}, "
            f"{'the chunked loss, ' if self.chunked_loss else ''}"
            f"{format_size(self.predicted_peak_bytes)} of {format_size(self.budget_bytes)}"
            f"{offloaded if kinds else ''}"
        )


class Fit(NamedTuple):
    """A choice, with all that it adds to the peak and the bytes that were left for its tensors."""

    parts: dict[str, int]
    choice: Choice
    room: int

    @property
    def nbytes(self) -> int:
        return sum(self.parts.values())


class StepPlanner:
    """A planner of micro-batches and checkpointing levels that caches the costs it measures."""

    def __init__(self, passes: Passes, optimizer: Optimizer | None) -> None:
        self._module, self._optimizer, self._passes = passes.module, optimizer, passes
        self._device, self._budget = passes.device, passes.budget
        self._setting: object = None
        self._costs: dict[RowShape, dict[_Key, Cost]] = {}
        self._state_bytes = self._step_bytes = 0  # the optimizer's predicted memory
        self._runtime: int | None = None
        self._measured_since = True  # whether a pass was measured since the runtime was
        self.least_runtime = 0  # a caller's own estimate, which keeps plans the same between runs
        self.kept_rows = 0  # how many rows' outputs the caller needs room for
        self.may_chunk = True  # whether streamed blocks may take their rows in chunks
        self.caution = 1.0  # a safety factor, raised when an allocation fails despite the plan

    def plan(
        self, batch: RowBatch, reason: str | None, *, chunked_loss: bool
    ) -> tuple[StepPlan, Choice, int]:
        """Return the plan for a batch, the choice behind it, and the bytes left for tensors.

        `reason` says why the batch must not be split, or is None. Call this with no gradients held.
        """
        fit = self._fit_in_memory(batch, reason)
        return self._plan_of(fit, batch, reason, chunked_loss), fit.choice, fit.room

    def costliest(self, batch: RowBatch) -> RowBatch:
        """Return a batch of copies of its costliest row, for a model that reads sizes from it."""
        passes = self._passes
        level = len(passes.levels) - 1

        def cost(row: int) -> float:
            twice = RowBatch(batch.rows([row, row]))  # so that one row counts as a part
            chunks = int(passes.must_stream())
            nbytes = passes.measure(twice, 1, level, 0, exact=True, chunks=chunks).nbytes
            return nbytes if nbytes < math.inf else 0

        self.forget_costs()
        return RowBatch(batch.rows([max(batch.extreme_rows(), key=cost)] * batch.count))

    def start(self) -> None:
        """Begin to plan the batches of one update."""

    def _fit_in_memory(self, batch: RowBatch, reason: str | None) -> Fit:
        choose_in = partial(self._choose, batch, splittable=not reason)
        if not self._passes.has_run:
            choose_in(2**62)  # a small pass loads the kernels
        return self._fit(batch, reason, choose_in, self._fixed_parts, self._step_bytes)

    def _fit(
        self,
        batch: RowBatch,
        reason: str | None,
        choose_in: Callable[[int], Choice],
        fixed_parts: Callable[[], dict[str, int]],
        step_bytes: int,
    ) -> Fit:
        """Choose in the room that `fixed_parts` leave. The result may be over the budget."""
        parts = fixed_parts()
        while True:  # measuring may load more kernels, and so leave less room
            room = int((self._budget - sum(parts.values())) / GAPS / self.caution)
            choice = choose_in(room)
            before, parts = parts, fixed_parts()
            if parts == before:
                break
        working = max(min(choice.nbytes, 2**62) * GAPS * self.caution, step_bytes)
        return Fit(parts | {"working": math.ceil(working)}, choice, room)

    def _plan_of(self, fit: Fit, batch: RowBatch, reason: str | None, chunked: bool) -> StepPlan:
        """Return the plan, or raise `BudgetTooSmall` if it is over the budget."""
        parts, choice, _ = fit
        if choice.nbytes == math.inf and not reason and batch.count > 1:
            raise Unproven(f"a pass over 1 of its rows fails ({self._passes.last_fault})")
        if choice.nbytes == math.inf:
            raise ScrimpError(
                f"No pass over this batch fits in {format_size(self._budget)}, and a pass on "
                f"fake tensors failed ({self._passes.last_fault}). Try a larger budget."
            )
        if fit.nbytes > self._budget:
            raise self._refusal(parts, reason)
        blocks = tuple(block.name for block in self._passes.levels[choice.level])
        sizes = tuple(even_split(batch.count, choice.micro_batches))
        return StepPlan(sizes, blocks, chunked, reason, self._budget, parts)

    def follow_changes(self, chunked_loss: bool) -> bool:
        """Clear the cached costs if the training setup has changed, and return whether it has.

        The setup is the modules' modes, the weights' dtypes, which weights train, autocast, and
        whether the loss is chunked.
        """
        kind = self._device.torch.type
        setting = (
            [module.training for module in self._module.modules()],
            [(weight.requires_grad, weight.dtype) for weight in self._module.parameters()],
            self._optimizer and len(trained_by(self._optimizer)),
            chunked_loss,
            torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind),
        )
        if changed := setting != self._setting:
            self._setting = setting
            if self._optimizer and self._passes.trains:
                self._state_bytes, self._step_bytes = self._optimizer_cost(self._optimizer)
            self._costs.clear()
            offloader = self._passes.offloader
            for weight in self._module.parameters() if self._device.is_host else ():
                if not (offloader and offloader.store.holds(weight.detach())):
                    weight.detach().sum()  # a memory-mapped weight is not resident until it is read
        return changed

    def _optimizer_cost(self, optimizer: Optimizer) -> tuple[int, int]:
        return optimizer_cost(optimizer, self._device)

    def _fixed_parts(self) -> dict[str, int]:
        """Return the bytes of the parts whose size does not depend on the batch."""
        kind, state = self._device.torch.type, self._held_state_bytes()
        weights = sum(weight.nbytes for weight in self._module.parameters())
        # Measuring a GPU is slow. If the process grows there, an allocation fails, and that
        # raises `caution`.
        if self._device.is_host or self._measured_since or self.caution > 1 or not self._runtime:
            workspace(self._device.torch).release()
            self._device.release_cached()
            rest = max(0, self._device.held_bytes() - state - weights + self._offloaded_bytes())
            if rest < self.least_runtime:
                self._runtime = self.least_runtime
            else:
                self._runtime = stable_estimate(f"step-{kind}", rest, _STEP, self._runtime)
            self._measured_since = False
        return {
            "runtime": self._runtime + self._first_use_bytes(),
            "weights": weights,
            "gradients": self._gradient_bytes(),
            "optimizer": max(state, self._state_bytes),
            "reserve": self._budget - self._passes.ceiling + self._buffer_copy_bytes(),
        } | (
            {"outputs": outputs} if (outputs := self.kept_rows * self._passes.output_bytes) else {}
        )

    def _offloaded_bytes(self) -> int:
        """Return the bytes of weights and of optimizer state that are not resident now."""
        return 0

    def _before_measuring(self) -> None:
        """Get ready to run a pass that does not stream its weights."""

    def _held_state_bytes(self) -> int:
        return held_bytes(self._optimizer) if self._optimizer else 0

    def _first_use_bytes(self) -> int:
        if self._passes.has_run:
            return 0
        return self._device.profile.kernel_bytes(torch.get_num_threads())

    def _buffer_copy_bytes(self) -> int:
        """Each micro-batch starts from a copy of the tensors that a pass changes."""
        return self._passes.copied_bytes

    def _gradient_bytes(self) -> int:
        return sum(map(exact_bytes, self._passes.trained_weights()))

    def _choose(self, batch: RowBatch, room: int, *, splittable: bool) -> Choice:
        """Choose how to run the batch in `room` bytes, measuring costs that are not cached."""

        measure = partial(self._cost, batch, room, splittable)
        levels = self._passes.levels
        most = max(1, *map(len, levels))
        shares = list(accumulate((len(blocks) / most for blocks in levels), max))
        return choose(measure, shares, batch.count, room, splittable=splittable)

    def _cost(self, batch: RowBatch, room: int, splittable: bool, rows: int, level: int) -> Cost:
        key = rows, level, rows == batch.count, 0
        if key not in (known := self._costs_like(batch.row_shape, key)):
            self._before_measuring()
            self._measured_since, exact = True, rows == 1 or not splittable
            run = partial(self._passes.measure, batch, rows, level, exact=exact)
            self._device.release_cached()
            free = self._passes.ceiling - self._device.held_bytes()
            first_use = self._first_use_bytes()
            free = int((free - first_use - self._gradient_bytes()) / GAPS)
            # An unsplit batch takes as long as an update, so try fake tensors first.
            cost = None if splittable else run(0)
            if cost is None or not min(free, room + first_use) < cost.nbytes < math.inf:
                cost = run(free)
            known[key] = cost
        return known[key]

    def _costs_like(self, shape: RowShape, key: _Key) -> dict[_Key, Cost]:
        """Return a slightly larger shape's cached costs if they include `key`, else `shape`'s."""
        if key not in self._costs.get(shape, ()):
            for other, costs in self._costs.items():
                if key in costs and _barely_covers(other, shape):
                    return costs
        if len(self._costs) >= _MOST_SHAPES and shape not in self._costs:
            del self._costs[next(iter(self._costs))]
        return self._costs.setdefault(shape, {})

    def forget_costs(self) -> None:
        self._costs.clear()

    def _refusal(self, parts: dict[str, int], unsplittable: str | None) -> BudgetTooSmall:
        """Return the error that states the minimum budget."""
        # Another process, or this one after more work, may round the other way. The allowance for
        # kernels that have not run is generous, and makes up half of that margin.
        margin = 2 * _STEP if self._passes.has_run else _STEP
        minimum = round_up(sum(parts.values()) + margin, MIB)
        notes = [f"The batch is not split, because {unsplittable}."] if unsplittable else []
        notes += build_advice(on_host=self._device.is_host)
        subject = "This update" if self._passes.trains else "Evaluating this batch"
        return budget_too_small(subject, minimum, self._budget, where_it_goes(parts), *notes)


def _barely_covers(larger: RowShape, shape: RowShape) -> bool:
    """Return whether each dimension of `larger` equals or slightly exceeds that of `shape`."""
    if list(map(len, larger)) != list(map(len, shape)):
        return False
    sizes = zip(sum(larger, ()), sum(shape, ()), strict=True)
    return all(_CLOSE_ENOUGH * large <= size <= large for large, size in sizes)
