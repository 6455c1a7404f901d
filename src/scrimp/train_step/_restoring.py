"""Restoring the state that a pass over a model changes."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from scrimp.memory._devices import Device
from scrimp.memory._sizes import MIB

_LARGEST_BUFFER = 64 * MIB


class Buffers:
    """Copies of the buffers of up to `largest` bytes, such as BatchNorm's running statistics."""

    def __init__(self, modules: Iterable[nn.Module], largest: int) -> None:
        self._values = [
            (buffer, buffer.detach().clone())
            for module in modules
            for buffer in module.buffers()
            if buffer.numel() * buffer.element_size() <= largest and buffer.dtype != torch.bool
        ]

    def restore_values(self) -> None:
        for buffer, value in self._values:
            is_view = buffer.layout != torch.strided or 0 in buffer.stride()
            if buffer.shape == value.shape and not is_view and not buffer.is_inference():
                buffer.data.copy_(value)  # `data` avoids autograd's check of saved tensors


class Snapshot:
    """A copy of the random state, and of a model's buffers, attributes, dicts and lists."""

    def __init__(self, model: nn.Module, device: Device) -> None:
        self._device, self._random = device, device.random_state()
        self.buffers = Buffers([model], _LARGEST_BUFFER)
        self._containers: list[tuple[Any, Any]] = [
            (held, held.copy() if held else ())
            for module in model.modules()
            for held in (vars(module), *vars(module).values())
            if type(held) in (dict, OrderedDict, defaultdict, list)
        ]

    def restore(self) -> None:
        for container, contents in self._containers:
            container.clear()
            container.extend(contents) if type(container) is list else container.update(contents)
        self.buffers.restore_values()
        self._device.set_random_state(self._random)


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Override an attribute of this one instance inside the context."""
    own = vars(owner)
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        own.pop(name, None)
        own.update(before)
