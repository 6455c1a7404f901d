"""Restoring the state that a pass over a model changes."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from scrimp.memory._devices import Device
from scrimp.memory._foreach import foreach_
from scrimp.memory._sizes import MIB

_LARGEST_BUFFER = 64 * MIB


class Buffers:
    """Copies of the buffers of up to `largest` bytes, such as BatchNorm's running statistics."""

    def __init__(self, modules: Iterable[nn.Module], largest: int) -> None:
        self._buffers = [
            buffer
            for module in modules
            for buffer in module.buffers()
            if _is_writable(buffer) and buffer.nbytes <= largest and buffer.dtype != torch.bool
        ]
        self._values = [torch.empty_like(buffer) for buffer in self._buffers]
        foreach_("copy_", self._values, [buffer.detach() for buffer in self._buffers])

    def restore_values(self) -> None:
        # `data` avoids autograd's check of saved tensors.
        pairs = zip(self._buffers, self._values, strict=True)
        same = [(buffer.data, value) for buffer, value in pairs if buffer.shape == value.shape]
        foreach_("copy_", [buffer for buffer, _ in same], [value for _, value in same])


def _is_writable(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and 0 not in tensor.stride() and not tensor.is_inference()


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
