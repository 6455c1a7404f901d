"""Measuring what a pass costs, by running it under a probe and undoing it."""

import gc
import math
from collections.abc import Callable, Collection
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from scrimp.memory._devices import is_out_of_memory
from scrimp.memory._tracking import storages
from scrimp.train_step._choosing import Cost
from scrimp.train_step._hugging_face import every_layer
from scrimp.train_step._passes import Pass, Passes, blaming_the_split
from scrimp.train_step._pieces import WHOLE, Pieces
from scrimp.train_step._precision import exact_bytes, exact_dtype
from scrimp.train_step._replaying import described
from scrimp.train_step._rows import RowBatch
from scrimp.train_step.interception._calls import BATCH_NORM, CannotSplit
from scrimp.train_step.offloading._streamer import Streaming
from scrimp.train_step.probing._fake_tensors import Outgrown
from scrimp.train_step.probing._probe import OutOfRoom, Probe
from scrimp.train_step.restoring._caches import clear_caches_that_hold
from scrimp.train_step.restoring._generators import same_state
from scrimp.utils._pytree import batch_bytes

_Found = TypeVar("_Found")


class Meter:
    """The measurer of a model's passes.

    Attributes:
        last_fault: The error of the last pass that could not be measured.
        has_kernels: Whether a pass has run without fake tensors, and so has loaded its kernels.
        output_bytes: The most that `Result.output` was seen to hold for one row.
    """

    def __init__(self, passes: Passes) -> None:
        self._passes = passes
        self._device = passes.device
        self.last_fault = ""
        self.has_kernels = passes.budget.planned_runtime > 0  # which has room for them
        self.output_bytes = 0

    def note_real_pass(self) -> None:
        self.has_kernels = True

    def measure(
        self,
        batch: RowBatch,
        rows: int,
        level: int,
        room: int,
        *,
        exact: bool,
        streaming: Streaming | None = None,
        pieces: Pieces = WHOLE,
    ) -> Cost:
        """Return the cost of a pass over the first `rows` rows, and undo the pass's effects.

        Both the cost and `room` exclude the gradients. Unless `exact`, a cost above `room` may come
        back as infinite.
        """
        how = Pass(batch, slice(0, rows), level, streaming, pieces=pieces).measuring()
        work = partial(self._measure, how)
        cost = self.probed(work, room, exact=exact, streams=streaming is not None)
        return cost or Cost(math.inf)

    def probed(
        self, work: Callable[[Probe], _Found], room: int, *, exact: bool, streams: bool = False
    ) -> _Found | None:
        """Call `work` with a probe of `room` bytes, and undo its effects.

        A GPU's fake tensors take some memory, so work there is either all real or all fake. If it
        does not fit and need not be `exact`, the result is None.
        """
        passes = self._passes
        fake_bytes = 0 if streams else self._largest_weight_bytes()
        while True:
            probe = Probe(
                room,
                passes.budget.ceiling,
                self._device,
                passes.shapes,
                strict=room > 0 and not self._device.is_host,
                fake_bytes=fake_bytes,
            )
            living = probe.fakes.living
            try:
                return work(probe)
            except Outgrown as signal:
                (fake_bytes,) = signal.args
            except OutOfRoom:
                if not exact:
                    return None
                room = 0
            finally:
                del probe
                passes.rollback.undo()
                _forget_fakes(living)
            gc.collect()  # an abandoned pass leaves cycles that hold its tensors
            self._device.release_cached()

    def _largest_weight_bytes(self) -> int:
        """Return the size of the largest weight, or of its gradient if it has one."""
        weights = self._passes.module.parameters()
        return max((exact_bytes(w) if w.requires_grad else w.nbytes for w in weights), default=0)

    def _measure(self, how: Pass, probe: Probe) -> Cost:
        weights = self._passes.trained_weights()
        generators = self._passes.snapshot.generators
        drawn_before = generators.own_state()
        try:
            _give_gradients(weights, how, probe)
            with blaming_the_split(how):
                output_bytes = self._output_bytes(how, probe)
        finally:
            for weight in weights:
                weight.grad = None
        if output_bytes is None:
            return Cost(math.inf)

        traits = self._passes.traits
        # Scripted BatchNorm shows only in its operations, which instance norm also uses.
        if probe.takes_statistics and not how.is_whole and not traits.has_instance_norm:
            raise CannotSplit(BATCH_NORM)
        # What Python draws may choose the layers or the sizes of the next pass.
        has_drawn = not same_state(drawn_before, generators.own_state())
        if probe.depends_on_values or how.batch.has_python_numbers or has_drawn:
            traits.note_dependence_on_values()
        if not probe.is_fake:
            self.note_real_pass()
        self.output_bytes = max(self.output_bytes, output_bytes // len(how.rows))
        return self._cost(how, probe, weights)

    def _output_bytes(self, how: Pass, probe: Probe) -> int | None:
        """Run the pass and return the size of its output, or None if it cannot run this way."""
        try:
            with every_layer(self._passes.module), probe.watch():
                return batch_bytes(self._passes.execute(how, probe.mark).output)
        except OutOfRoom:
            raise
        except Exception as error:
            is_plain_pass = not how.level and not probe.is_fake
            if is_plain_pass and not is_out_of_memory(error):  # so the fault is the user's own
                raise
            self.last_fault = described(error)
            return None

    def _cost(self, how: Pass, probe: Probe, weights: list[Tensor]) -> Cost:
        per_operation, per_weight = self._device.profile.pass_flops
        elements = sum(weight.numel() for weight in weights)
        fixed_flops = per_operation * probe.operations + per_weight * elements
        burst = 1.0
        if probe.sees_everything:
            burst = min(1, probe.burst_bytes / max(1, probe.cost_bytes))
        saved_bytes = self._passes.saved_bytes
        return Cost(probe.cost_bytes, burst, probe.flops, fixed_flops, saved_bytes)


def _give_gradients(weights: list[Tensor], how: Pass, probe: Probe) -> None:
    """Every micro-batch but the first finds gradients in place, unless they are streamed."""
    streamed = set()
    if how.streaming:
        streamed = set(how.streaming.streamer.offloader.weights())
    make = probe.fakes.twin if probe.is_fake else torch.zeros_like
    for weight in weights:
        if weight not in streamed:
            weight.grad = make(weight, dtype=exact_dtype(weight))


def _forget_fakes(living: Collection[object]) -> None:
    if living:
        clear_caches_that_hold(lambda tensor: any(each in living for each in storages(tensor)))
