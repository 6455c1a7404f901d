"""The state outside the carry that a step function changes, such as BatchNorm's statistics."""

import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_forward_pre_hook,
)
from torch.utils.weak import WeakTensorKeyDictionary

from scrimp.recompute._attributes import Attributes
from scrimp.utils._pytree import batch_bytes

_Slot = tuple[nn.Module, str]  # a module, and the name of one of its buffers
_HOST_RANDOM_BYTES = 28_000  # Python's state is a tuple of 625 objects


class Values(NamedTuple):
    """That state at one moment."""

    copies: Any  # for each tensor that is changed in place: its memory, and a copy of that
    buffers: dict[_Slot, Tensor | None]  # those that are replaced
    attributes: dict[nn.Module, Attributes]
    host_random: Any  # the state of Python's and NumPy's generators, if the steps use them


class Effects:
    """A record of what the steps have changed, with the value that each part had before.

    A step that is recomputed starts from the state that it first saw, and its changes are undone.
    """

    def __init__(self) -> None:
        self._initial = Values(WeakTensorKeyDictionary(), {}, {}, None)

    def before_writing(self, tensor: Tensor) -> None:
        if tensor not in self._initial.copies:
            self._initial.copies[tensor] = (tensor.data, tensor.clone())

    def watching_buffers(self) -> AbstractContextManager[object]:
        """Return a context that notices a module's buffer being replaced."""

        def note(module: nn.Module, name: str, _: Tensor | None) -> None:
            if hasattr(module, name):  # or else it is a new one, which has no earlier value
                self._initial.buffers.setdefault((module, name), getattr(module, name))

        return register_module_buffer_registration_hook(note)

    @contextmanager
    def watching_python(self) -> Iterator[None]:
        """Notice changes to attributes and to Python's generators. It is too slow for each step."""
        called: dict[nn.Module, Attributes] = {}

        def note(module: nn.Module, _: object) -> None:
            if module not in called:
                called[module] = Attributes([module])

        before = _host_random()
        with register_module_forward_pre_hook(note):
            yield
        changed = {module: saved for module, saved in called.items() if any(saved.changed())}
        self._initial.attributes.update(changed)
        if _host_random() != before:
            self._initial = self._initial._replace(host_random=before)

    def nbytes(self) -> int:
        """Return the size of one result of `values`."""
        copies, buffers, attributes, host_random = self._initial
        written = [copy for _, copy in copies.values()]
        replaced = list(buffers.values())
        named = [new for saved in attributes.values() for _, _, new in saved.changed()]
        nbytes = batch_bytes([written, replaced, named])
        if host_random:
            nbytes += _HOST_RANDOM_BYTES
        return nbytes

    def values(self) -> Values:
        """Copy, as it is now, all that the steps are known to change."""
        initial = self._initial
        copies = WeakTensorKeyDictionary()
        for tensor in initial.copies:
            copies[tensor] = (tensor.data, tensor.clone())
        buffers = {slot: getattr(*slot) for slot in initial.buffers}
        attributes = {module: Attributes([module]) for module in initial.attributes}
        host_random = _host_random() if initial.host_random else None
        return Values(copies, buffers, attributes, host_random)

    def restore(self, values: Values) -> None:
        """Go back to `values`. What was first changed after them gets its initial value."""
        initial = self._initial
        for tensor, first in initial.copies.items():
            memory, copy = values.copies.get(tensor, first)
            tensor.data = memory.copy_(copy)
        for slot, buffer in (initial.buffers | values.buffers).items():
            setattr(*slot, buffer)
        for attributes in (initial.attributes | values.attributes).values():
            attributes.restore()
        host_random = values.host_random or initial.host_random
        if host_random:
            pythons, numpys = host_random
            random.setstate(pythons)
            np.random.set_state(numpys)


def _host_random() -> tuple[Any, Any]:
    """Return the state of Python's and NumPy's generators, in a form that `==` can compare."""
    kind, keys, *rest = np.random.get_state()
    return random.getstate(), (kind, np.asarray(keys).tolist(), *rest)
