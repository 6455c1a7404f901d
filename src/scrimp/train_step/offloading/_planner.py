"""Planning batches when weights, gradients and optimizer state may be offloaded."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from torch.optim import Optimizer

from scrimp.train_step._choosing import Choice, Cost, choose_streamed
from scrimp.train_step._passes import GAPS, Passes
from scrimp.train_step._planning import Fit, StepPlan, StepPlanner
from scrimp.train_step._precision import exact_bytes
from scrimp.train_step._rows import RowBatch
from scrimp.train_step.offloading._offloader import Offloader
from scrimp.train_step.offloading._placement import KINDS, Item, Kind, Placement, placed
from scrimp.train_step.offloading._sliced_step import SlicedStep

# Times are relative to one pass with everything in memory.
_WORTH_WRITING = 1.15  # offloading state must be predicted to be this many times as fast
_STREAMED_TIME = 1.45
_SLACK = 0.3  # of a pass's memory; an allocator with no room to cache in spends its time in faults
_STATE: tuple[Kind, ...] = ("optimizer",)


class OffloadPlanner(StepPlanner):
    """A planner that offloads as much as the budget demands: state, and then all else.

    While the weights and their gradients fit, passes run as they do without offloading. Below
    that they are streamed. `plan` also moves the tensors to where its plan needs them.
    """

    def __init__(self, passes: Passes, offloader: Offloader, *, can_stream: bool = True) -> None:
        super().__init__(passes, offloader.optimizer)
        self._offloader, self._can_stream = offloader, can_stream
        self._states: dict[object, int] = {}  # the predicted bytes, by weight
        self._sliced_step_bytes, self._has_masters = 0, False
        self.start()

    def start(self) -> None:
        self._optimizer = self._offloader.optimizer
        # One placement has to serve all the batches of an update.
        self._most_working = self._most_saved = 0
        self._streams = self._steps_in_slices = False

    def plan(
        self, batch: RowBatch, reason: str | None, *, chunked_loss: bool
    ) -> tuple[StepPlan, Choice, int]:
        fit, kinds = self._best_fit(batch, reason)
        plan, choice = self._plan_of(fit, batch, reason, chunked_loss), fit.choice
        self._streams |= bool(choice.chunks)
        self._steps_in_slices |= bool(kinds)
        self._most_working = working = max(self._most_working, fit.parts["working"])
        self._most_saved = max(self._most_saved, choice.saved_bytes)
        kinds = KINDS if self._streams else _STATE * self._steps_in_slices
        parts = self._parts_without(kinds) | {"working": working}
        spare = self._budget - sum(parts.values())
        if spare < self._most_saved + sum(item.nbytes for item in self._items(kinds)):
            spare = max(0, spare - int(_SLACK * working * self._device.is_host))
        placement = self._place(kinds, spare, self._most_saved)

        sizes = placement.sizes()
        for kind in kinds:
            parts[kind] += sum(item.nbytes for item in self._items([kind])) - sizes.get(kind, 0)
        parts["working"] += placement.kept_activation_bytes
        left = self._budget - sum(parts.values()) + parts["working"]
        plan = replace(plan, parts=parts, offloaded=sizes, chunks=max(1, choice.chunks))
        plan = replace(plan, disk_bytes=self._offloader.disk_bytes(placement))
        return plan, choice, int(left / GAPS / self.caution)

    def minimum(self, batch: RowBatch, reason: str | None, chunked_loss: bool) -> int:
        """Return the budget that a refusal would state. Nothing is moved."""
        self.follow_changes(chunked_loss)
        fit = self._streamed_fit(batch, reason, leanest=True)
        return self._refusal(fit.parts, reason).minimum_bytes

    def movable_bytes(self) -> int:
        """Return how much memory offloading everything would free."""
        return sum(item.nbytes for item in self._items(KINDS) if self._offloader.is_resident(item))

    def make_room(self, nbytes: int, states: dict[object, int] | None = None) -> None:
        """Offload what is needed to leave `nbytes` free, and room for the `states` of weights."""
        self.start()
        self._states, before = states or self._states, self._states
        parts = self._parts_without(KINDS)
        self._place(KINDS, self._budget - sum(parts.values()) - nbytes)
        self._states = before

    def _best_fit(self, batch: RowBatch, reason: str | None) -> tuple[Fit, tuple[Kind, ...]]:
        """Return the best way to run a batch, and the kinds that it counts on offloading."""
        fits: list[tuple[Fit, tuple[Kind, ...]]] = []
        is_away = self._keeps_away() and self._passes.must_stream()
        least = sum(self._parts_without(["optimizer"]).values()) + self._sliced_step_bytes
        if not self._can_stream or not (self._streams or is_away or least > self._budget):
            fits.append(self._resident_fit(batch, reason))
            fit = fits[0][0]
            is_fast = fit.choice.time <= _STREAMED_TIME or not fits[0][1]
            if not self._can_stream or (fit.nbytes <= self._budget and is_fast):
                return fits[0]
        fits.insert(0, (self._streamed_fit(batch, reason), KINDS))
        return min(fits, key=lambda each: max(self._budget, each[0].nbytes))

    def _resident_fit(self, batch: RowBatch, reason: str | None) -> tuple[Fit, tuple[Kind, ...]]:
        """Keep the weights and their gradients, and the state too unless that is much slower."""
        whole, time = None, math.inf
        if sum(self._fixed_parts().values()) < self._budget:
            whole = self._fit_in_memory(batch, reason)
            time = whole.choice.time if whole.nbytes <= self._budget else math.inf
        if whole and time <= _WORTH_WRITING:
            return whole, ()
        splittable, per_byte = not reason, 2 * self._device.profile.offload_flops
        least = 1 if splittable else batch.count
        cost = self._cost(batch, 2**62, splittable, least, 0)
        # Larger micro-batches save passes but push state out. This many rows cost least in all.
        rows = math.sqrt(batch.count * cost.fixed_flops / (per_byte * max(1, cost.nbytes)))
        wanted = max(1, rows * splittable) * cost.nbytes + 1, whole.room if whole else 0

        def choose_in(room: int) -> Choice:
            return self._choose(batch, int(min(room, max(wanted))), splittable=splittable)

        fixed = partial(self._parts_without, ["optimizer"])
        lean = self._fit(batch, reason, choose_in, fixed, self._sliced_step_bytes)
        pushed = sum(self._fixed_parts().values()) + lean.parts["working"] - self._budget
        moving = per_byte * max(0, pushed) / max(1, cost.flops * batch.count / least)
        if whole and time < math.inf and time <= _WORTH_WRITING * (lean.choice.time + moving):
            return whole, ()
        return lean, ("optimizer",)

    def _streamed_fit(self, batch: RowBatch, reason: str | None, *, leanest: bool = False) -> Fit:
        levels = self._passes.levels
        level = max(range(len(levels)), key=lambda index: len(levels[index]))

        def measure(rows: int, chunks: int) -> Cost:
            key = rows, level, rows == batch.count, chunks
            if key not in (known := self._costs_like(batch.row_shape, key)):
                self._measured_since = True
                run = partial(self._passes.measure, batch, rows, level, exact=True, chunks=chunks)
                if (cost := run(0)).nbytes == math.inf:  # the model needs real values
                    cost = run(int((self._passes.ceiling - self._device.held_bytes()) / GAPS))
                known[key] = cost
            return known[key]

        def choose_in(room: int) -> Choice:
            chunkable = self.may_chunk and bool(levels[level]) and not leanest
            return choose_streamed(
                measure,
                level,
                batch.count,
                0 if leanest else room,
                splittable=not reason,
                chunkable=chunkable and not batch.unsplittable,
            )

        fixed = partial(self._parts_without, KINDS)
        return self._fit(batch, reason, choose_in, fixed, self._sliced_step_bytes)

    def _place(self, kinds: Sequence[Kind], spare: int, saved: int = 0) -> Placement:
        offloader, keeps_away = self._offloader, self._keeps_away()
        placement = placed(
            self._items(kinds),
            spare,
            saved,
            lambda item: not keeps_away or offloader.is_resident(item),
        )
        if keeps_away and not kinds:
            placement = placed(self._items(["optimizer"]), 2**62, 0, offloader.is_resident)
        placement.steps_in_slices = bool(kinds) or self._has_masters
        offloader.apply(placement)
        offloader.is_for_training |= self._passes.trains
        return placement

    def _keeps_away(self) -> bool:
        """Evaluation does not bring back what the next update would only write out again."""
        return not self._passes.trains and self._offloader.is_for_training

    def _items(self, kinds: Sequence[Kind]) -> list[Item]:
        items = []
        for weight in self._offloader.weights():
            held = sum(state.nbytes for _, state in self._offloader.states(weight))
            has_gradient = self._passes.trains and weight.requires_grad
            sizes = {
                "weights": weight.nbytes,
                "gradients": exact_bytes(weight) if has_gradient else 0,
                "optimizer": max(held, self._states.get(weight, 0)),
            }
            items += [Item(kind, weight, sizes[kind]) for kind in kinds if sizes[kind]]
        return items

    def _parts_without(self, kinds: Sequence[Kind]) -> dict[str, int]:
        parts = self._fixed_parts()
        for item in self._items(kinds):
            parts[item.kind] = max(0, parts[item.kind] - item.nbytes)
        return parts

    def _optimizer_cost(self, optimizer: Optimizer) -> tuple[int, int]:
        sliced = SlicedStep(self._offloader, optimizer)
        self._states = dict(sliced.state_bytes().items())
        self._sliced_step_bytes, self._has_masters = sliced.step_bytes(), sliced.has_masters()
        state = sum(self._states.values())
        # On a GPU even the prediction takes memory, so it is made only where it may be used.
        if self._has_masters or state + 2 * self._gradient_bytes() > self._budget:
            return state, self._sliced_step_bytes
        predicted, step = super()._optimizer_cost(optimizer)
        return max(state, predicted), step

    def _offloaded_bytes(self) -> int:
        return sum(self._offloader.offloaded_bytes(kind) for kind in KINDS if kind != "gradients")

    def _before_measuring(self) -> None:
        spare = self._budget - sum(self._parts_without(["optimizer"]).values())
        if spare > 0:  # or else the budget will be refused, and fake tensors read no weight
            items = self._items(["optimizer"])
            self._offloader.apply(placed(items, spare, 0, self._offloader.is_resident))
