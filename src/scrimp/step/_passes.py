"""One forward and backward pass over some rows, for real or to learn its cost."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from scrimp.errors import InputError
from scrimp.loading._nested import map_tensors
from scrimp.memory._devices import Device, is_out_of_memory
from scrimp.memory._sizes import MIB
from scrimp.memory._workspace import workspace
from scrimp.step._blocks import ladder, recomputing
from scrimp.step._choosing import Choice, Cost
from scrimp.step._dropout import UNSPLIT_COST, leaner
from scrimp.step._hollow import Shapes
from scrimp.step._in_place import in_place
from scrimp.step._pressure import Lookouts, make_room
from scrimp.step._probe import Probe
from scrimp.step._restoring import Snapshot
from scrimp.step._rows import RowBatch

Loss = Callable[[Any, Any], tuple[Tensor, Any]]

_log = logging.getLogger("scrimp")
# What one more pass wastes, as arithmetic: for each operation, and for each trained weight.
_FIXED_FLOPS = {"cpu": (1e6, 150), "cuda": (5e8, 6000)}
_RESERVE = {"cpu": 24 * MIB, "cuda": 128 * MIB}  # for what is allocated out of sight


class MixesRows(BaseException):
    """The model takes statistics over its batch. Not an `Exception`, so no model catches it."""


class Passes:
    def __init__(
        self, model: nn.Module, module: nn.Module, loss: Loss, device: Device, budget: int
    ) -> None:
        """`module` is the model without any wrapper."""
        self.ceiling = budget - _RESERVE[device.torch.type]
        self._model, self._module, self._loss, self._device = model, module, loss, device
        self.ladder = ladder(module)
        self._shapes = Shapes()
        self.mixes_rows = False  # these are all found out on the way
        self.has_dropout = self.has_instance_norm = False
        self.depends_on_values = False
        self.has_run = False  # whether a whole pass was real, so that its kernels are loaded

    def run(
        self, batch: RowBatch, span: slice, choice: Choice, room: int | None = None
    ) -> tuple[float, float]:
        """Add the summed loss's gradients, and return that loss and its count.

        Given `room`, raise `OutOfRoom` rather than take more.
        """
        if room is None:
            check = partial(make_room, self._device, choice.burst * choice.nbytes, self.ceiling)
            check()
            return self._run(batch, span, choice.rung, check)
        probe = Probe(room, self.ceiling, self._device, self._shapes, strict=True)
        with probe.watch():
            return self._run(batch, span, choice.rung, probe.mark)

    def measure(self, batch: RowBatch, rows: int, rung: int, room: int) -> Cost:
        """Both the cost and the `room` leave out the gradients. The pass leaves no trace."""
        probe = Probe(room, self.ceiling, self._device, self._shapes)
        with self._undone(), self._gradients_in_place(probe) as weights:
            try:
                with probe.watch():
                    self._run(batch, slice(0, rows), rung, probe.mark, measuring=True)
            except Exception as error:
                if not (rung or probe.is_hollow or is_out_of_memory(error)):
                    raise
                _log.debug("A pass over %d rows could not be measured: %s", rows, error)
                return Cost(math.inf)
        # Scripted code hides its calls, but not its operations. Instance norm has the same ones.
        if probe.takes_statistics and not (self.mixes_rows or self.has_instance_norm):
            self.mixes_rows = True
            raise MixesRows
        self.depends_on_values |= probe.depends_on_values
        self.has_run |= not probe.is_hollow
        per_operation, per_weight = _FIXED_FLOPS[self._device.torch.type]
        fixed = per_operation * probe.operations + per_weight * sum(w.numel() for w in weights)
        burst = min(1, probe.burst_bytes / max(1, probe.cost_bytes)) if probe.sees_everything else 1
        return Cost(
            probe.cost_bytes, burst, probe.flops, fixed, UNSPLIT_COST if self.has_dropout else 1
        )

    def on_device(self, rows: Any) -> Any:
        if self._device.is_host:
            return rows
        return map_tensors(rows, lambda tensor: tensor.to(self._device.torch))

    def _run(
        self,
        batch: RowBatch,
        span: slice,
        rung: int,
        check: Callable[[], None],
        *,
        measuring: bool = False,
    ) -> tuple[float, float]:
        mode = partial(_Calls, self, Lookouts(check), is_split=span.stop - span.start < batch.count)
        with torch.enable_grad(), recomputing(self.ladder[rung], mode):
            with mode():
                loss, count = _checked(self._loss(self._model, self.on_device(batch.rows(span))))
            if (count or measuring) and loss.requires_grad:
                with torch.autocast(self._device.torch.type, enabled=False):
                    loss.backward()  # type: ignore[no-untyped-call]
        return (float(loss.detach()), count) if count else (0.0, 0.0)

    @contextmanager
    def _undone(self) -> Iterator[None]:
        snapshot = Snapshot(self._module, self._device)
        try:
            yield
        finally:
            snapshot.restore()
            torch.clear_autocast_cache()  # these two may hold hollow tensors
            workspace(self._device.torch).release()
            self._device.release_cached()

    @contextmanager
    def _gradients_in_place(self, probe: Probe) -> Iterator[list[Tensor]]:
        """As they are for every micro-batch but the first."""
        weights: list[Tensor] = [w for w in self._module.parameters() if w.requires_grad]
        for weight in weights:
            shaped = torch.empty_like(weight, device="meta")
            weight.grad = (
                probe.hollows.like(shaped) if probe.is_hollow else torch.zeros_like(weight)
            )
        try:
            yield weights
        finally:
            for weight in weights:
                weight.grad = None


class _Calls(TorchFunctionMode):
    """Sees each call that the model makes to torch, and takes some over."""

    def __init__(self, passes: Passes, lookouts: Lookouts, *, is_split: bool) -> None:
        super().__init__()
        self._passes, self._lookouts, self._is_split = passes, lookouts, is_split

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.batch_norm and kwargs["training"]:
            self._passes.mixes_rows = True
            if self._is_split:
                raise MixesRows
        self._passes.has_instance_norm |= func is F.instance_norm
        result = in_place(func, args, kwargs)
        if result is None and self._is_split:
            result = leaner(func, args, kwargs)
            self._passes.has_dropout |= result is not None
        if result is None:
            result = func(*args, **kwargs)
        self._lookouts.note(result)
        return result


def _checked(result: Any) -> tuple[Tensor, float]:
    if isinstance(result, tuple | list) and len(result) == 2:
        loss, count = result
        if isinstance(loss, Tensor) and loss.numel() == 1:
            # `tolist`, as a probe takes `item` for a sign that sizes depend on values.
            count = count.tolist() if hasattr(count, "tolist") else count
            if isinstance(count, int | float) and count >= 0:
                return loss, float(count)
    raise InputError(
        "loss= must return the loss summed over the micro-batch, and how many terms that sum has, "
        'as in: F.cross_entropy(model(x), y, reduction="sum"), len(y)'
    )
