"""Putting back what a pass over a model changes."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import nn

from scrimp.memory._devices import Device
from scrimp.memory._sizes import MIB

_LARGEST_COPIED = 4 * MIB  # larger buffers are tables and masks, which no pass writes to


class BufferValues:
    """Such as BatchNorm's running statistics."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._buffers = [
            (owner, name, buffer)
            for module in modules
            for owner in module.modules()
            for name, buffer in owner.named_buffers(recurse=False)
        ]
        self._values = [
            (buffer, buffer.detach().clone())
            for _, _, buffer in self._buffers
            if buffer.numel() * buffer.element_size() <= _LARGEST_COPIED
        ]

    def restore(self) -> None:
        for owner, name, buffer in self._buffers:
            if getattr(owner, name) is not buffer:
                setattr(owner, name, buffer)
        for buffer, value in self._values:
            if buffer.shape == value.shape and not buffer.is_inference():
                buffer.data.copy_(value)  # through `data`, or autograd would refuse what it saved


class Snapshot:
    """A model's buffers and attributes, and the random state."""

    def __init__(self, model: nn.Module, device: Device) -> None:
        self._device, self._random = device, device.random_state()
        self._buffers = BufferValues([model])
        self._attributes = [(module, dict(vars(module))) for module in model.modules()]

    def restore(self) -> None:
        for module, attributes in self._attributes:
            vars(module).clear()
            vars(module).update(attributes)
        self._buffers.restore()
        self._device.set_random_state(self._random)


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute of this one object for a while."""
    own = vars(owner)
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        own.pop(name, None)
        own.update(before)
