"""Copies of a model's buffers, so that an update changes them once however often the model runs."""

import weakref
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from scrimp.memory._foreach import foreach_
from scrimp.memory._sizes import KIB
from scrimp.recompute._writes import written_by

# A larger buffer is nearly always a constant table or mask, which a copy would only waste room on.
_ALWAYS_COPIED = 64 * KIB
_written: weakref.WeakSet[Any] = weakref.WeakSet()  # the storages of larger ones that do change


class UncopiedBuffer(BaseException):
    """A signal that a pass was about to change a buffer of which there is no copy.

    From now on there will be one, so the caller starts again. No model catches a `BaseException`.
    """


class Values:
    """Copies of the values of some tensors."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._tensors = list(filter(_is_writable, tensors))
        self._values = [torch.empty_like(tensor) for tensor in self._tensors]
        foreach_("copy_", self._values, [tensor.detach() for tensor in self._tensors])

    def restore(self) -> None:
        # `data` avoids autograd's check of saved tensors.
        pairs = zip(self._tensors, self._values, strict=True)
        same = [(tensor.data, value) for tensor, value in pairs if tensor.shape == value.shape]
        foreach_("copy_", [tensor for tensor, _ in same], [value for _, value in same])


class Buffers:
    """The buffers of some modules as they are now, whether a pass changes or replaces them."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        # The public listing leaves out a buffer that is still None.
        owners = [inner for module in modules for inner in module.modules() if inner._buffers]
        self._tables = [(owner._buffers, dict(owner._buffers.items())) for owner in owners]
        self._values = Values(buffer for owner in owners for buffer in _copied(owner))

    def restore(self) -> None:
        for table, buffers in self._tables:
            for name, buffer in buffers.items():
                table[name] = buffer
        self._values.restore()


def changing_buffers(model: nn.Module) -> list[tuple[str, Tensor]]:
    """Return the buffers that `Buffers` copies, with their names."""
    copied = {buffer for module in model.modules() for buffer in _copied(module)}
    return [(name, buffer) for name, buffer in model.named_buffers() if buffer in copied]


def guarding_buffers(model: nn.Module) -> AbstractContextManager[object]:
    """Return a context that raises `UncopiedBuffer` before a buffer with no copy is changed."""
    copied = {buffer for _, buffer in changing_buffers(model)}
    others = [buffer for buffer in model.buffers() if buffer not in copied and _is_writable(buffer)]
    return _Guard(others) if others else nullcontext()


class _Guard(TorchFunctionMode):
    def __init__(self, buffers: list[Tensor]) -> None:
        super().__init__()
        self._storages = {buffer.untyped_storage() for buffer in buffers}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for tensor in written_by(func, args, kwargs):
            if tensor.untyped_storage() in self._storages:
                _written.add(tensor.untyped_storage())
                raise UncopiedBuffer
        return func(*args, **kwargs)


def _copied(module: nn.Module) -> list[Tensor]:
    """Return those of a module's own buffers that may change."""
    is_hidden = isinstance(module, torch.jit.ScriptModule)  # no mode sees its calls
    return [
        buffer
        for buffer in filter(_is_writable, module.buffers(recurse=False))
        if is_hidden or buffer.nbytes <= _ALWAYS_COPIED or buffer.untyped_storage() in _written
    ]


def _is_writable(tensor: Tensor) -> bool:
    is_frozen = tensor.is_inference() and not torch.is_inference_mode_enabled()
    return tensor.layout == torch.strided and 0 not in tensor.stride() and not is_frozen
