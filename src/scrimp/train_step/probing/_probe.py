"""Measuring the memory that some code needs, without ever exceeding the memory available."""

from typing import Any

import torch
from torch import Tensor

from scrimp.memory._devices import Device
from scrimp.memory._sizes import KIB
from scrimp.memory._tracking import TensorTracker, storages
from scrimp.train_step.probing._fake_tensors import FakeTensors, Shapes
from scrimp.train_step.probing._pressure import make_room

# Kernels that copy their operands into a layout of their own, which the tracker cannot see.
_COPYING = ("convolution", "rnn", "attention")
_COPYING_IF_STRIDED = ("norm", "pool", "upsample", "softmax", "mm")
_MATMULS = {"mm": 0, "bmm": 0, "addmm": 1, "addmm_": 1, "baddbmm": 1}  # left operand's index
_NEGLIGIBLE = 16 * KIB
_UNSEEN = 3  # the factor that covers backward and composite operations, if torch hides them


class OutOfRoom(MemoryError):
    """The next operation would go over the budget."""


class Probe(TensorTracker):
    """A tensor tracker that computes operations only while they fit in `room` bytes.

    From the first operation that would not fit, results are fake tensors: the cost is still
    measured, but the values are meaningless. With `strict`, that operation raises `OutOfRoom`
    instead. `ceiling` limits the memory of the whole process.
    """

    def __init__(
        self, room: int, ceiling: int, device: Device, shapes: Shapes, *, strict: bool = False
    ) -> None:
        super().__init__()
        self.fakes, self.is_fake = FakeTensors(device.torch), room <= 0
        self._ceiling, self._device = ceiling, device
        self.burst_bytes = self._since_mark = 0  # the most that is allocated between two marks
        self._room, self._shapes, self._strict = room, shapes, strict
        self._most_bytes, self._is_running = 0, False
        self.operations = self.flops = 0
        self.depends_on_values = False  # whether another batch of this shape may cost more
        self.takes_statistics = False

    @property
    def cost_bytes(self) -> int:
        """The peak memory of the tracked code, with a margin if some operations were hidden."""
        most = max(self._most_bytes, self.peak_bytes)
        return most if self.sees_everything else _UNSEEN * most

    def take_peak(self) -> int:
        """Return `cost_bytes`, and start it again from the bytes that are alive."""
        cost = self.cost_bytes
        self._most_bytes = self.peak_bytes = self.live_bytes
        return cost

    def mark(self) -> None:
        """Mark a point at which a real pass would check the process's memory."""
        # In backward, the probe's own call of an operation triggers a check that no real pass has.
        if not self._is_running:
            self._since_mark = 0

    def run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Record an operation's cost, and run it on real or fake tensors."""
        self._is_running = True
        try:
            return self._run(func, args, kwargs)
        finally:
            self._is_running = False

    def _run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.sees_everything or func.is_view:
            return func(*args, **kwargs)
        name = func.__name__.partition(".")[0]
        predicted = self._shapes.of(func, args, kwargs)
        needed = predicted[1] if predicted else 0
        if any(word in name for word in _COPYING):
            copies = sum(s.nbytes() for s in storages(args) if s.nbytes() <= 4 * needed)
            needed = 2 * needed + copies
        elif any(word in name for word in _COPYING_IF_STRIDED):
            needed *= 3 if name in _MATMULS and args[0].element_size() < 4 else 1  # fp32 sums
            needed += sum(arg.nbytes for arg in args if _is_strided(arg, name in _MATMULS))
        self._most_bytes = max(self._most_bytes, self.live_bytes + needed)
        self._since_mark += needed
        self.burst_bytes = max(self.burst_bytes, self._since_mark)
        if self._most_bytes > self._room:
            if self._strict:
                raise OutOfRoom
            self.is_fake = True
        if self.is_fake:
            result = self.fakes.run(func, args, kwargs, predicted)
        else:
            if needed > _NEGLIGIBLE:
                make_room(self._device, needed, self._ceiling)
            result = func(*args, **kwargs)
        self._note(func, name, args, result)
        return result

    def _note(self, func: Any, name: str, args: tuple[Any, ...], result: Any) -> None:
        """Count an operation's FLOPs, and detect batch statistics and data-dependent sizes."""
        self.operations += 1
        if name in _MATMULS:
            self.flops += 2 * result.numel() * args[_MATMULS[name]].shape[-1]
        elif name == "convolution":
            self.flops += 6 * result.numel() * (args[1].numel() // len(args[1]))  # with backward
        elif name in ("native_batch_norm", "cudnn_batch_norm"):
            self.takes_statistics |= args[5]
        elif name == "_local_scalar_dense":
            self.depends_on_values |= args[0].dtype in (torch.int32, torch.int64)
        elif name == "_pack_padded_sequence" or (
            torch.Tag.dynamic_output_shape in func.tags and _has_mask(name, args)
        ):
            self.depends_on_values = True


def _is_strided(arg: object, may_be_transposed: bool) -> bool:
    """Return whether `arg` is a non-contiguous tensor that a kernel would have to copy."""
    if not isinstance(arg, Tensor) or arg.layout != torch.strided or arg.is_contiguous():
        return False
    return not (may_be_transposed and 1 in arg.stride()[-2:])


def _has_mask(name: str, args: tuple[Any, ...]) -> bool:
    """Return False for indexing without a mask, whose output size is not data-dependent."""
    return name != "index" or any(isinstance(i, Tensor) and i.dtype == torch.bool for i in args[1])
