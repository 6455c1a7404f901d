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
_NEGLIGIBLE = 16 * KIB  # a smaller result is not worth a look at the process's memory
_LARGEST_COPIED = 4  # times the result's size; a larger storage is taken to be only partly read
_HALF_MATMUL = 3  # times the size of a half-precision product, which is summed in fp32 beside it
_UNSEEN = 3  # the factor that covers backward and composite operations, if torch hides them


class OutOfRoom(MemoryError):
    """The next operation would go over the budget."""


class Probe(TensorTracker):
    """A tensor tracker that computes operations only while they fit in `room` bytes.

    From the first operation that would not fit, results are fake tensors: the cost is still
    measured, but the values are meaningless. With `strict`, that operation raises `OutOfRoom`
    instead. `ceiling` limits the memory of the whole process. `fake_bytes` is the size of
    the largest fake tensor that is foreseen.
    """

    def __init__(
        self,
        room: int,
        ceiling: int,
        device: Device,
        shapes: Shapes,
        *,
        strict: bool = False,
        fake_bytes: int = 0,
    ) -> None:
        super().__init__()
        self._room = room
        self._ceiling = ceiling
        self._device = device
        self._shapes = shapes
        self._strict = strict
        self._most_bytes = 0
        self._since_mark = 0
        self._is_running = False
        self.fakes = FakeTensors(device.torch, fake_bytes)
        self.is_fake = room <= 0
        self.burst_bytes = 0  # the most that is allocated between two marks
        self.operations = 0
        self.flops = 0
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
        needed = _with_hidden_copies(name, args, predicted[1] if predicted else 0)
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
            is_training = args[5]
            self.takes_statistics |= is_training
        elif name == "_local_scalar_dense":
            self.depends_on_values |= args[0].dtype in (torch.int32, torch.int64)
        elif name == "_pack_padded_sequence" or _has_dynamic_shape(func, name, args):
            self.depends_on_values = True


def _with_hidden_copies(name: str, args: tuple[Any, ...], result_bytes: int) -> int:
    """Return the bytes that an operation takes while it runs."""
    if any(word in name for word in _COPYING):  # its result, too, is made in the other layout
        sizes = [storage.nbytes() for storage in storages(args)]
        copies = sum(size for size in sizes if size <= _LARGEST_COPIED * result_bytes)
        return 2 * result_bytes + copies
    if any(word in name for word in _COPYING_IF_STRIDED):
        is_matmul = name in _MATMULS
        if is_matmul and args[0].element_size() < 4:
            result_bytes *= _HALF_MATMUL
        return result_bytes + sum(arg.nbytes for arg in args if _is_strided(arg, is_matmul))
    return result_bytes


def _is_strided(arg: object, may_be_transposed: bool) -> bool:
    """Return whether `arg` is a non-contiguous tensor that a kernel would have to copy."""
    if not isinstance(arg, Tensor) or arg.layout != torch.strided or arg.is_contiguous():
        return False
    return not (may_be_transposed and 1 in arg.stride()[-2:])


def _has_dynamic_shape(func: Any, name: str, args: tuple[Any, ...]) -> bool:
    """Return whether the size of an operation's result depends on its operands' values."""
    if torch.Tag.dynamic_output_shape not in func.tags:
        return False
    if name == "index":  # it has the tag, but only a mask makes its size vary
        return any(isinstance(index, Tensor) and index.dtype == torch.bool for index in args[1])
    return True
