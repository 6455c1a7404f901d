"""Measuring what some code costs, without ever holding more than there is room for."""

from typing import Any

import torch
from torch import Tensor

from scrimp.memory._devices import Device
from scrimp.memory._sizes import KIB
from scrimp.memory._tracking import TensorTracker, storages
from scrimp.train_step.probing._fake_tensors import FakeTensors, Shapes
from scrimp.train_step.probing._pressure import make_room

# Kernels that copy their operands into a layout of their own, out of a tally's sight.
_COPYING = ("convolution", "rnn", "attention")
_COPYING_IF_STRIDED = ("norm", "pool", "upsample", "softmax", "mm")
_PRODUCTS = {"mm": 0, "bmm": 0, "addmm": 1, "addmm_": 1, "baddbmm": 1}  # and their left operand
_NEGLIGIBLE = 16 * KIB
_UNSEEN = 3  # what backward and composite operations add, where torch does not show them


class OutOfRoom(MemoryError):
    """The next operation would go over the budget."""


class Probe(TensorTracker):
    """Operations run for real while they fit in `room` bytes.

    From the first one that would not, they are only sized, so the cost comes out all the same
    but the values are void. With `strict`, that operation raises `OutOfRoom` instead.
    """

    def __init__(
        self, room: int, ceiling: int, device: Device, shapes: Shapes, *, strict: bool = False
    ) -> None:
        """`ceiling` is for all that the process holds."""
        super().__init__()
        self.fakes, self.is_fake = FakeTensors(device.torch), room <= 0
        self._ceiling, self._device = ceiling, device
        self.burst_bytes = self._since_mark = 0  # the most that is allocated between two marks
        self._room, self._shapes, self._strict = room, shapes, strict
        self._most_bytes = 0
        self.operations = self.flops = 0
        self.depends_on_values = False  # whether another batch of this shape may cost more
        self.takes_statistics = False

    @property
    def cost_bytes(self) -> int:
        most = max(self._most_bytes, self.peak_bytes)
        return most if self.sees_everything else _UNSEEN * most

    def mark(self) -> None:
        self._since_mark = 0

    def run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.sees_everything or func.is_view:
            return func(*args, **kwargs)
        name = func.__name__.partition(".")[0]
        predicted = self._shapes.of(func, args, kwargs)
        needed = predicted[1] if predicted else 0
        if any(word in name for word in _COPYING):
            needed = 2 * needed + sum(
                s.nbytes() for s in storages(args) if s.nbytes() <= 4 * needed
            )
        elif any(word in name for word in _COPYING_IF_STRIDED):
            needed *= 3 if name in _PRODUCTS and args[0].element_size() < 4 else 1  # fp32 sums
            needed += sum(arg.nbytes for arg in args if _is_strided(arg, name in _PRODUCTS))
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
        self.operations += 1
        if name in _PRODUCTS:
            self.flops += 2 * result.numel() * args[_PRODUCTS[name]].shape[-1]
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
    if not isinstance(arg, Tensor) or arg.layout != torch.strided or arg.is_contiguous():
        return False
    return not (may_be_transposed and 1 in arg.stride()[-2:])


def _has_mask(name: str, args: tuple[Any, ...]) -> bool:
    """Indexing gives a size that depends on the values only if an index is a mask."""
    return name != "index" or any(isinstance(i, Tensor) and i.dtype == torch.bool for i in args[1])
