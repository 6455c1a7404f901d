"""The state outside the carry that a step function changes, such as BatchNorm's statistics."""

from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.modules.module import register_module_buffer_registration_hook
from torch.utils.weak import WeakTensorKeyDictionary

from scrimp.utils._pytree import batch_bytes

_Slot = tuple[nn.Module, str]  # a module, and the name of one of its buffers


class Values(NamedTuple):
    """That state at one moment."""

    copies: Any  # of the tensors that are changed in place, by the tensor
    buffers: dict[_Slot, Tensor | None]  # those that are replaced


class Effects:
    """A record of what the steps have changed, with the value that each part had before.

    A step that is recomputed starts from the state that it first saw, and its changes are undone.
    """

    def __init__(self) -> None:
        self._initial = Values(WeakTensorKeyDictionary(), {})

    def before_writing(self, tensor: Tensor) -> None:
        if tensor not in self._initial.copies:
            self._initial.copies[tensor] = tensor.clone()

    def watching_buffers(self) -> AbstractContextManager[object]:
        """Return a context that notices a module's buffer being replaced."""

        def note(module: nn.Module, name: str, _: Tensor | None) -> None:
            if hasattr(module, name):  # or else it is a new one, which has no earlier value
                self._initial.buffers.setdefault((module, name), getattr(module, name))

        return register_module_buffer_registration_hook(note)

    def nbytes(self) -> int:
        """Return the size of one result of `values`."""
        return batch_bytes([*self._initial.copies.values(), *self._initial.buffers.values()])

    def values(self) -> Values:
        copies = WeakTensorKeyDictionary()
        for tensor in self._initial.copies:
            copies[tensor] = tensor.clone()
        return Values(copies, {slot: getattr(*slot) for slot in self._initial.buffers})

    def restore(self, values: Values) -> None:
        """Go back to `values`. What was first changed after them gets its initial value."""
        for tensor, initial in self._initial.copies.items():
            # `data` avoids autograd's check of saved tensors.
            tensor.data.copy_(values.copies.get(tensor, initial))
        for slot, buffer in (self._initial.buffers | values.buffers).items():
            setattr(*slot, buffer)
