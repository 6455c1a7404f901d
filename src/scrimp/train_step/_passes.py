"""Running a forward and backward pass over a micro-batch, to train or to measure its cost."""

import gc
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from scrimp.errors import InputError, ScrimpError
from scrimp.memory._devices import Device, is_out_of_memory
from scrimp.memory._sizes import MIB
from scrimp.memory._workspace import workspace
from scrimp.train_step._blocks import checkpointing, checkpointing_levels
from scrimp.train_step._choosing import Choice, Cost
from scrimp.train_step._hugging_face import every_layer
from scrimp.train_step._restoring import Snapshot
from scrimp.train_step._rows import RowBatch
from scrimp.train_step.interception._calls import BATCH_NORM, Calls, CannotSplit, Traits
from scrimp.train_step.interception._dropout import UNSPLIT_COST
from scrimp.train_step.probing._fake_tensors import FakeTensors, Outgrown, Shapes
from scrimp.train_step.probing._pressure import Check, MemoryChecks, make_room
from scrimp.train_step.probing._probe import OutOfRoom, Probe
from scrimp.utils._pytree import map_tensors

Loss = Callable[[Any, Any], tuple[Tensor, Any]]
Sums = tuple[Tensor, Tensor | float]  # a summed loss and its count, which may still be on a GPU

_SMALL = 16 * MIB  # allowed even over budget, so that the reported minimum is accurate


class Passes:
    """The runner of a model's forward and backward passes.

    `model` is what the loss function receives, and `module` is that model without any wrapper.
    """

    def __init__(
        self, model: nn.Module, module: nn.Module, loss: Loss, device: Device, budget: int
    ) -> None:
        self._budget, self.ceiling = budget, budget - device.profile.reserve_bytes
        self._model, self._module, self._loss, self._device = model, module, loss, device
        self.levels = checkpointing_levels(module)
        self._shapes = Shapes()
        self.traits = Traits()
        self.last_fault = ""  # the error of the last pass that could not be measured
        self.has_run = False  # whether a pass ran without fake tensors, and so loaded its kernels

    def begin(self) -> None:
        """Save the state that `undo` restores."""
        self.snapshot = Snapshot(self._module, self._device)

    def undo(self) -> None:
        """Restore the state that `begin` saved, and release cached memory."""
        self.snapshot.restore()
        torch.clear_autocast_cache()  # this cache and the workspace may hold fake tensors
        workspace(self._device.torch).release()
        self._device.release_cached()

    @contextmanager
    def trying(self) -> Iterator[None]:
        """Run a small experiment and then undo it. Raise `OutOfRoom` if it would not fit."""
        room = max(_SMALL, self.ceiling - self._device.held_bytes())
        try:
            with Probe(room, self.ceiling, self._device, self._shapes, strict=True).watch():
                yield
        finally:
            self.undo()

    def run(self, batch: RowBatch, span: slice, choice: Choice, room: int | None = None) -> Sums:
        """Accumulate the gradients of a micro-batch's summed loss, and return the loss and count.

        A whole batch gets the gradients of its mean loss instead, exactly as in a plain loop.

        If `room` is given, raise `OutOfRoom` instead of allocating more than that many bytes.
        """
        if span.start:  # buffers that a pass changes, as in spectral norm, change once an update
            self.snapshot.buffers.restore_values()
        with _blaming_the_split(batch, span.stop - span.start):
            if not self._device.is_host:  # the GPU's allocator keeps to the budget by itself
                with self._device.limited_to(self._budget):
                    return self._run(batch, span, choice.level, lambda: None)
            if room is None:
                check = partial(make_room, self._device, choice.burst * choice.nbytes, self.ceiling)
                check()
                return self._run(batch, span, choice.level, check)
            probe = Probe(room, self.ceiling, self._device, self._shapes, strict=True)
            with probe.watch():
                return self._run(batch, span, choice.level, probe.mark)

    def measure(self, batch: RowBatch, rows: int, level: int, room: int, *, exact: bool) -> Cost:
        """Return the cost of a pass over the first `rows` rows, and undo the pass's effects.

        Both the cost and `room` exclude the gradients. Unless `exact`, a cost above `room` may come
        back as infinite.
        """
        # A GPU's fake tensors take some memory, so a pass there is either all real or all fake.
        strict = not self._device.is_host
        fake_bytes = max((w.nbytes for w in self._module.parameters()), default=0)
        while True:
            probe = Probe(
                room, self.ceiling, self._device, self._shapes, strict=strict and room > 0
            )
            probe.fakes = FakeTensors(self._device.torch, fake_bytes)
            try:
                return self._measure(batch, rows, level, probe)
            except Outgrown as signal:
                (fake_bytes,) = signal.args
            except OutOfRoom:
                if not exact:
                    return Cost(math.inf)
                room = 0
            del probe
            gc.collect()  # an abandoned pass leaves cycles that hold its tensors
            self._device.release_cached()

    def _measure(self, batch: RowBatch, rows: int, level: int, probe: Probe) -> Cost:
        with _blaming_the_split(batch, rows), self._measuring(probe) as weights:
            try:
                with every_layer(self._module), probe.watch():
                    self._run(batch, slice(0, rows), level, probe.mark, measuring=True)
            except OutOfRoom:
                raise
            except Exception as error:
                if not (level or probe.is_fake or is_out_of_memory(error)):
                    raise
                self.last_fault = _described(error)
                return Cost(math.inf)
        # Scripted BatchNorm shows only in its operations, which instance norm also uses.
        if probe.takes_statistics and rows < batch.count and not self.traits.has_instance_norm:
            raise CannotSplit(BATCH_NORM)
        self.traits.depends_on_values |= probe.depends_on_values
        self.has_run |= not probe.is_fake
        per_operation, per_weight = self._device.profile.pass_flops
        fixed = per_operation * probe.operations + per_weight * sum(w.numel() for w in weights)
        burst = min(1, probe.burst_bytes / max(1, probe.cost_bytes)) if probe.sees_everything else 1
        unsplit = UNSPLIT_COST if self.traits.has_dropout else 1
        return Cost(probe.cost_bytes, burst, probe.flops, fixed, unsplit)

    def on_device(self, rows: Any) -> Any:
        if self._device.is_host:
            return rows
        return map_tensors(rows, lambda tensor: _sent(tensor, self._device.torch))

    def _run(
        self, batch: RowBatch, span: slice, level: int, check: Check, *, measuring: bool = False
    ) -> Sums:
        is_split = span.stop - span.start < batch.count
        calls = Calls(self.traits, MemoryChecks(check), is_split=is_split)
        with torch.enable_grad(), checkpointing(self.levels[level]), calls:
            loss, count = _checked(self._loss(self._model, self.on_device(batch.rows(span))))
            # A mean over nothing is NaN, and so is that mean times its count.
            is_void = isinstance(count, float) and not count and not loss.isfinite().all()
            if loss.requires_grad and (measuring or not is_void):
                scale = (
                    torch.ones_like(loss) if is_split else torch.ones_like(loss) / divisor(count)
                )
                # `loss.backward()` would suspend `calls`, which any recomputation has to see again.
                with torch.autocast(self._device.torch.type, enabled=False):
                    torch.autograd.backward([get_gradient_edge(loss)], [scale])
        loss = loss.detach().reshape(()).double()
        if isinstance(count, Tensor):
            return loss.masked_fill(loss.isnan() & (count == 0), 0), count
        return torch.zeros_like(loss) if is_void else loss, count

    @contextmanager
    def _measuring(self, probe: Probe) -> Iterator[list[Tensor]]:
        """Preallocate gradients, as every micro-batch but the first finds them; undo on exit."""
        weights: list[Tensor] = [w for w in self._module.parameters() if w.requires_grad]
        for weight in weights:
            weight.grad = (probe.fakes.twin if probe.is_fake else torch.zeros_like)(weight)
        try:
            yield weights
        finally:
            for weight in weights:
                weight.grad = None
            self.undo()


@contextmanager
def _blaming_the_split(batch: RowBatch, rows: int) -> Iterator[None]:
    """Turn an error in a pass over part of a batch into `CannotSplit`.

    Code that works on a whole batch may fail on part of it, as `squeeze()` does on one row.
    """
    try:
        yield
    except Exception as error:
        if rows == batch.count or isinstance(error, ScrimpError) or is_out_of_memory(error):
            raise
        raise CannotSplit(f"a pass over {rows} of its rows fails ({_described(error)})") from None


def divisor(count: Tensor | float) -> Tensor | float:
    """Return `count`, or 1 in place of 0."""
    return count + (count == 0)


def _sent(tensor: Tensor, where: torch.device) -> Tensor:
    """Move a tensor to a GPU without making the host wait."""
    if tensor.is_cpu and tensor.layout == torch.strided:
        tensor = tensor.contiguous().pin_memory()
    return tensor.to(where, non_blocking=True)


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"


def _checked(result: Any) -> Sums:
    """Validate the result of the user's loss function, and return its loss and count."""
    if isinstance(result, tuple | list) and len(result) == 2:
        loss, count = result
        if isinstance(loss, Tensor) and loss.numel() == 1:
            if isinstance(count, Tensor) and count.is_cuda and count.numel() == 1:
                return loss, count.detach().reshape(()).double()
            # Avoid `item`, which a probe treats as a sign of data-dependent sizes.
            count = count.tolist() if hasattr(count, "tolist") else count
            if isinstance(count, int | float) and count >= 0:
                return loss, float(count)
    raise InputError(
        "loss= must return the loss summed over the micro-batch, and how many terms that sum has, "
        'as in: F.cross_entropy(model(x), y, reduction="sum"), len(y)'
    )
