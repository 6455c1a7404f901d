"""Planning batches when weights, gradients and optimizer state may be offloaded."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from torch.optim import Optimizer

from scrimp.memory._ledger import Ledger
from scrimp.train_step._budget import GAPS, UNLIMITED
from scrimp.train_step._choosing import Choice, Cost, choose_streamed
from scrimp.train_step._measuring import Meter
from scrimp.train_step._passes import Passes
from scrimp.train_step._pieces import WHOLE
from scrimp.train_step._plan import Constraints, Plan, Refusal
from scrimp.train_step._planning import Fit, StepPlanner
from scrimp.train_step._precision import exact_bytes
from scrimp.train_step._rows import RowBatch
from scrimp.train_step.offloading._placement import KINDS, Item, Kind, Placement, placed
from scrimp.train_step.offloading._sliced_step import SlicedStep
from scrimp.train_step.offloading._streamer import Streamer, Streaming
from scrimp.train_step.probing._optimizer_cost import OptimizerCost

# Times are relative to one pass with everything in memory.
_WORTH_WRITING = 1.15  # offloading state must be predicted to be this many times as fast
_STREAMED_TIME = 1.45  # what a streamed pass is taken to need; a slower resident one gives way
_SLACK = 0.3  # of a pass's memory; an allocator with no room to cache in spends its time in faults

_Kinds = tuple[Kind, ...]
_STATE: _Kinds = ("optimizer",)


class _Option(NamedTuple):
    """A way to run a batch, and the kinds that it counts on offloading."""

    fit: Fit
    kinds: _Kinds


@dataclass(frozen=True)
class _Needs:
    """What the batches of an update have needed so far. One placement has to serve them all."""

    working_bytes: int = 0
    saved_bytes: int = 0
    streams: bool = False
    steps_in_slices: bool = False

    def including(self, fit: Fit, kinds: _Kinds) -> "_Needs":
        return _Needs(
            max(self.working_bytes, fit.ledger.parts["working"]),
            max(self.saved_bytes, fit.choice.saved_bytes),
            self.streams or fit.choice.chunks > 0,
            self.steps_in_slices or bool(kinds),
        )

    @property
    def kinds(self) -> _Kinds:
        """The kinds that may be offloaded."""
        if self.streams:
            return KINDS
        return _STATE if self.steps_in_slices else ()


class OffloadPlanner(StepPlanner):
    """A planner that offloads as much as the budget demands: state, and then all else.

    While the weights and their gradients fit, passes run as they do without offloading. Below
    that they are streamed. `plan` also moves the tensors to where its plan needs them.
    """

    def __init__(
        self, passes: Passes, meter: Meter, streamer: Streamer, *, can_stream: bool = True
    ) -> None:
        super().__init__(passes, meter, streamer.offloader.optimizer)
        self._streamer = streamer
        self._offloader = streamer.offloader
        self._can_stream = can_stream
        self._states: dict[object, int] = {}  # the predicted bytes, by weight
        self._sliced_step_bytes = 0
        self._has_masters = False
        self._needs = _Needs()

    def start(self) -> None:
        self._optimizer = self._offloader.optimizer
        self._needs = _Needs()

    def plan(self, batch: RowBatch, constraints: Constraints) -> Plan | Refusal:
        fit, kinds = self._best_fit(batch, constraints)
        verdict = self._verdict(fit, batch, constraints)
        if isinstance(verdict, Refusal):
            return verdict
        self._needs = self._needs.including(fit, kinds)
        return self._carried_out(verdict)

    def minimum(self, batch: RowBatch, constraints: Constraints) -> int:
        """Return the budget that a refusal would state. Nothing is moved."""
        self.follow_changes()
        fit = self._streamed_fit(batch, constraints, leanest=True)
        return self._refusal(fit.ledger, constraints).minimum_bytes

    def movable_bytes(self) -> int:
        return sum(item.nbytes for item in self._items(KINDS) if self._offloader.is_resident(item))

    def make_room(
        self, nbytes: int, constraints: Constraints, states: dict[object, int] | None = None
    ) -> None:
        self.start()
        predicted = self._states
        self._states = states or predicted
        self._place(KINDS, self._fixed_without(KINDS, constraints).room - nbytes)
        self._states = predicted

    def _carried_out(self, plan: Plan) -> Plan:
        """Move the tensors for the update so far, and return the plan with what that leaves."""
        needs = self._needs
        ledger = self._fixed_without(needs.kinds, plan.constraints)
        ledger = ledger.adding({"working": needs.working_bytes})
        spare = ledger.room
        is_tight = spare < needs.saved_bytes + self._bytes_of(needs.kinds)
        if is_tight:
            slack = int(_SLACK * needs.working_bytes) if self._device.is_host else 0
            spare = max(0, spare - slack)
        placement = self._place(needs.kinds, spare, needs.saved_bytes)

        offloaded = placement.sizes()
        for kind in needs.kinds:
            ledger = ledger.adding({kind: self._bytes_of([kind]) - offloaded.get(kind, 0)})
        ledger = ledger.adding({"working": placement.kept_activation_bytes})
        report = replace(
            plan.report,
            parts=dict(ledger.parts),
            offloaded=offloaded,
            chunks=max(1, plan.choice.chunks),
            disk_bytes=self._offloader.disk_bytes(placement),
        )
        for_passes = ledger.room + ledger.parts["working"]
        return replace(plan, room=int(for_passes / GAPS / plan.constraints.caution), report=report)

    def _best_fit(self, batch: RowBatch, constraints: Constraints) -> tuple[Fit, _Kinds]:
        weights_stay_away = self._keeps_away() and self._passes.must_stream()
        holds_weights = self._fixed_without(_STATE, constraints).room >= self._sliced_step_bytes
        if not self._can_stream:
            return self._resident_fit(batch, constraints)
        if self._needs.streams or weights_stay_away or not holds_weights:
            return self._streamed_fit(batch, constraints), KINDS

        resident = self._resident_fit(batch, constraints)
        is_fast = resident.fit.choice.time <= _STREAMED_TIME or not resident.kinds
        if resident.fit.ledger.fits and is_fast:
            return resident
        streamed = self._streamed_fit(batch, constraints)
        # If neither fits, the smaller one gives the minimum.
        if streamed.ledger.fits or streamed.ledger.total <= resident.fit.ledger.total:
            return streamed, KINDS
        return resident

    def _resident_fit(self, batch: RowBatch, constraints: Constraints) -> _Option:
        """Keep the weights and their gradients, and the state too unless that is much slower."""
        if constraints.leeway:  # larger pieces save more time than the state's traffic takes
            fixed = partial(self._fixed_without, _STATE, constraints)
            choose_in = partial(self._choose, batch, constraints)
            fit = self._fit(choose_in, fixed, constraints.caution, self._sliced_step_bytes)
            return _Option(fit, _STATE)
        whole = None
        if self._fixed(constraints).room > 0:
            whole = self._fit_in_memory(batch, constraints)
        if whole and whole.ledger.fits and whole.choice.time <= _WORTH_WRITING:
            return _Option(whole, ())
        lean, time = self._fit_without_state(batch, constraints, whole.room if whole else 0)
        if whole and whole.ledger.fits and whole.choice.time <= _WORTH_WRITING * time:
            return _Option(whole, ())
        return _Option(lean, _STATE)

    def _fit_without_state(
        self, batch: RowBatch, constraints: Constraints, least_room: int
    ) -> tuple[Fit, float]:
        """Return a fit that pushes optimizer state out, and its time with that of the traffic."""
        flops_per_byte = 2 * self._device.profile.offload_flops  # each is read and written
        least_rows = 1 if constraints.may_split else batch.count
        cost = self._cost(batch, constraints, UNLIMITED, least_rows, 0)
        rows = 1.0
        if constraints.may_split:
            # Larger micro-batches save passes but push state out. This many rows cost least in all.
            row_flops = flops_per_byte * max(1, cost.nbytes)
            rows = max(1, math.sqrt(batch.count * cost.fixed_flops / row_flops))
        wanted = max(rows * cost.nbytes + 1, least_room)

        def choose_in(room: int) -> Choice:
            return self._choose(batch, constraints, int(min(room, wanted)))

        fixed = partial(self._fixed_without, _STATE, constraints)
        fit = self._fit(choose_in, fixed, constraints.caution, self._sliced_step_bytes)
        pushed_out = max(0, fit.ledger.parts["working"] - self._fixed(constraints).room)
        batch_flops = max(1, cost.flops * batch.count / least_rows)
        return fit, fit.choice.time + flops_per_byte * pushed_out / batch_flops

    def _streamed_fit(
        self, batch: RowBatch, constraints: Constraints, *, leanest: bool = False
    ) -> Fit:
        level = self._passes.level_with_most_blocks
        has_blocks = bool(self._passes.levels[level])
        chunkable = constraints.may_chunk and has_blocks and not batch.unsplittable

        def cost(rows: int, chunks: int) -> Cost:
            streaming = Streaming(self._streamer, chunks)
            measure = partial(self._measure_on_fakes, batch, rows, level, streaming, WHOLE)
            return self._costs.of(batch, rows, level, chunks, measure)

        def choose_in(room: int) -> Choice:
            if constraints.leeway:
                streaming = Streaming(self._streamer, 1)
                return self._choose_pieces(batch, constraints, 0 if leanest else room, streaming)
            return choose_streamed(
                cost,
                level,
                batch.count,
                0 if leanest else room,
                splittable=constraints.may_split,
                chunkable=chunkable and not leanest,
            )

        fixed = partial(self._fixed_without, KINDS, constraints)
        return self._fit(choose_in, fixed, constraints.caution, self._sliced_step_bytes)

    def _place(self, kinds: Sequence[Kind], spare: int, saved: int = 0) -> Placement:
        offloader = self._offloader
        keeps_away = self._keeps_away()

        def may_stay(item: Item) -> bool:
            return not keeps_away or offloader.is_resident(item)

        if keeps_away and not kinds:  # whatever state is offloaded stays so
            placement = placed(self._items(_STATE), UNLIMITED, 0, may_stay)
        else:
            placement = placed(self._items(kinds), spare, saved, may_stay)
        placement = replace(placement, steps_in_slices=bool(kinds) or self._has_masters)
        offloader.apply(placement, for_training=self._passes.trains)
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
                "weights": self._offloader.bytes_of(weight),
                "gradients": exact_bytes(weight) if has_gradient else 0,
                "optimizer": max(held, self._states.get(weight, 0)),
            }
            items += [Item(kind, weight, sizes[kind]) for kind in kinds if sizes[kind]]
        return items

    def _bytes_of(self, kinds: Sequence[Kind]) -> int:
        return sum(item.nbytes for item in self._items(kinds))

    def _fixed_without(self, kinds: Sequence[Kind], constraints: Constraints) -> Ledger:
        """Return the fixed parts as they are with all of `kinds` offloaded that can be."""
        ledger = self._fixed(constraints)
        parts = dict(ledger.parts)
        for item in self._items(kinds):
            parts[item.kind] = max(0, parts[item.kind] - item.nbytes)
        return replace(ledger, parts=parts)

    def _optimizer_cost(self, optimizer: Optimizer) -> OptimizerCost:
        sliced = SlicedStep(self._offloader, optimizer)
        self._states = dict(sliced.state_bytes().items())
        self._sliced_step_bytes = sliced.step_bytes()
        self._has_masters = sliced.has_masters()
        state = sum(self._states.values())
        # On a GPU even the prediction takes memory, so it is made only where it may be used.
        trained_and_gradients = 2 * self._gradient_bytes()
        if self._has_masters or state + trained_and_gradients > self._budget.nbytes:
            return OptimizerCost(state, self._sliced_step_bytes)
        whole = super()._optimizer_cost(optimizer)
        return OptimizerCost(max(state, whole.state_bytes), whole.step_bytes)

    def _offloaded_bytes(self) -> int:
        offloaded_bytes = self._offloader.offloaded_bytes
        return offloaded_bytes("weights") + offloaded_bytes("optimizer")

    def _before_measuring(self, constraints: Constraints) -> None:
        spare = self._fixed_without(_STATE, constraints).room
        if spare > 0:  # or else the budget will be refused, and fake tensors read no weight
            placement = placed(self._items(_STATE), spare, 0, self._offloader.is_resident)
            self._offloader.apply(placement)
