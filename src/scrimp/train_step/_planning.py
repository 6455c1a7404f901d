"""Dividing the budget for each batch, from the process's memory and the measured cost of passes."""

import math
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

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
from scrimp.train_step._rows import RowBatch, RowShape
from scrimp.train_step.probing._optimizer_cost import held_bytes, optimizer_cost, trained_by

_STEP = 16 * MIB  # the size of the process is rounded up to a multiple of this
_CLOSE_ENOUGH = 0.75  # a shape at least this share of a measured shape's size reuses its costs
_MOST_SHAPES = 256

_Key = tuple[int, int, bool]  # the rows, the checkpointing level, and whether the batch is unsplit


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
    """

    micro_batches: tuple[int, ...]
    recomputed: tuple[str, ...]
    chunked_loss: bool
    unsplit_because: str | None
    budget_bytes: int
    parts: dict[str, int]

    @property
    def predicted_peak_bytes(self) -> int:
        """The predicted peak memory of the update in bytes, which is the sum of `parts`."""
        return sum(self.parts.values())

    def __str__(self) -> str:
        return (
            f"{len(self.micro_batches)} micro-batches of up to {max(self.micro_batches)} rows, "
            f"{len(self.recomputed)} blocks recomputed, "
            f"{'the chunked loss, ' if self.chunked_loss else ''}"
            f"{format_size(self.predicted_peak_bytes)} of {format_size(self.budget_bytes)}"
        )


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
        self.kept_rows = 0  # how many rows' outputs the caller needs room for
        self.checks_two_rows = False  # whether the check of a split needs room for two whole rows
        self.caution = 1.0  # a safety factor, raised when an allocation fails despite the plan

    def plan(
        self, batch: RowBatch, reason: str | None, *, chunked_loss: bool
    ) -> tuple[StepPlan, Choice, int]:
        """Return the plan for a batch, the choice behind it, and the bytes left for tensors.

        `reason` says why the batch must not be split, or is None. Call this with no gradients held.
        """
        if not self._passes.has_run:
            self._choose(batch, 2**62, splittable=not reason)  # a small pass loads the kernels
        parts = self._fixed_parts()
        while True:  # measuring may load more kernels, and so leave less room
            room = int((self._budget - sum(parts.values())) / GAPS / self.caution)
            choice = self._choose(batch, room, splittable=not reason)
            before, parts = parts, self._fixed_parts()
            if parts == before:
                break
        if choice.nbytes == math.inf:
            raise ScrimpError(
                f"No pass over this batch fits in {format_size(self._budget)}, and a pass on "
                f"fake tensors failed ({self._passes.last_fault}). Try a larger budget."
            )
        working = max(choice.nbytes * GAPS * self.caution, self._step_bytes)
        if self.checks_two_rows and not reason and choice.micro_batches == batch.count > 1:
            unborn = parts["optimizer"] - self._held_state_bytes()  # the check comes before it
            working = max(working, 2 * choice.nbytes * GAPS - unborn)
        parts["working"] = math.ceil(working)
        if sum(parts.values()) > self._budget:
            raise self._refusal(parts, reason)
        blocks = tuple(block.name for block in self._passes.levels[choice.level])
        sizes = tuple(even_split(batch.count, choice.micro_batches))
        return StepPlan(sizes, blocks, chunked_loss, reason, self._budget, parts), choice, room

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
                self._state_bytes, self._step_bytes = optimizer_cost(self._optimizer, self._device)
            self._costs.clear()
            for weight in self._module.parameters() if self._device.is_host else ():
                weight.detach().sum()  # a memory-mapped weight is not resident until it is read
        return changed

    def _fixed_parts(self) -> dict[str, int]:
        """Return the bytes of the parts whose size does not depend on the batch."""
        kind, state = self._device.torch.type, self._held_state_bytes()
        weights = sum(weight.nbytes for weight in self._module.parameters())
        # Measuring a GPU is slow. If the process grows there, an allocation fails, and that
        # raises `caution`.
        if self._device.is_host or self._measured_since or self.caution > 1 or not self._runtime:
            workspace(self._device.torch).release()
            self._device.release_cached()
            rest = max(0, self._device.held_bytes() - state - weights)
            self._runtime = stable_estimate(f"step-{kind}", rest, _STEP, self._runtime)
            self._measured_since = False
        return {
            "runtime": self._runtime + self._first_use_bytes(),
            "weights": weights,
            "gradients": self._gradient_bytes(),
            "optimizer": max(state, self._state_bytes),
            "reserve": self._budget - self._passes.ceiling,
        } | (
            {"outputs": outputs} if (outputs := self.kept_rows * self._passes.output_bytes) else {}
        )

    def _held_state_bytes(self) -> int:
        return held_bytes(self._optimizer) if self._optimizer else 0

    def _first_use_bytes(self) -> int:
        return 0 if self._passes.has_run else self._device.profile.first_use_bytes

    def _gradient_bytes(self) -> int:
        return sum(weight.nbytes for weight in self._passes.trained_weights())

    def _choose(self, batch: RowBatch, room: int, *, splittable: bool) -> Choice:
        """Choose how to run the batch in `room` bytes, measuring costs that are not cached."""

        def measure(rows: int, level: int) -> Cost:
            key = rows, level, rows == batch.count
            if key not in (known := self._costs_like(batch.row_shape, key)):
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

        levels = self._passes.levels
        most = max(1, *map(len, levels))
        shares = list(accumulate((len(blocks) / most for blocks in levels), max))
        return choose(measure, shares, batch.count, room, splittable=splittable)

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
        # Another process, or this one after more work, may round the other way.
        minimum = round_up(sum(parts.values()) + 2 * _STEP, MIB)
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
