"""Copies of tensors that a pass changes, and finding out which those are."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from scrimp.memory._foreach import foreach_
from scrimp.memory._operators import is_in_a_transform
from scrimp.memory._sizes import KIB
from scrimp.memory._tracking import not_intercepted
from scrimp.recompute._writes import assigns_data, written_by

# A weight or a larger tensor is nearly always constant in a pass, and a copy would only waste room.
_ALWAYS_COPIED = 64 * KIB
# Those that a pass was seen to change, each with whether it gave the tensor other memory.
_changing: Any = WeakTensorKeyDictionary()


class UncopiedTensor(BaseException):
    """A signal that a pass has changed a tensor that was thought to be constant.

    From now on it is copied too, so the caller starts again. No model catches a `BaseException`.
    """


def is_changing(tensor: Tensor) -> bool:
    return tensor in _changing


def needs_copy(tensor: Tensor) -> bool:
    if _is_always_copied(tensor):
        return True
    return bool(_changing) and tensor in _changing  # the lookup is slow, and the table mostly empty


def _is_always_copied(tensor: Tensor) -> bool:
    if isinstance(tensor, nn.Parameter) or tensor.numel() > _ALWAYS_COPIED:
        return False
    is_small = tensor.layout == torch.strided and tensor.nbytes <= _ALWAYS_COPIED
    return is_small and not tensor.requires_grad


class Values:
    """Copies of the values of some tensors."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._tensors: list[Tensor] = []
        self._memories: list[Tensor] = []
        self._values: list[Tensor] = []
        self.add(tensors)

    def add(self, tensors: Iterable[Tensor]) -> None:
        new = list(filter(_is_writable, tensors))
        memories = [tensor.data for tensor in new]  # `data` avoids autograd's check of versions
        values = [torch.empty_like(memory) for memory in memories]
        foreach_("copy_", values, memories)
        self._tensors += new
        self._memories += memories
        self._values += values

    def restore(self) -> None:
        for tensor, memory in zip(self._tensors, self._memories, strict=True):
            if _changing and _changing.get(tensor):  # a pass gives it other memory
                tensor.data = memory
        foreach_("copy_", self._memories, self._values)


class WriteGuard(TorchFunctionMode):
    """Copies any of `tensors` that has no copy into `values`, just before a call changes it.

    It is a mode of its own, or else another mode calls `before`.
    """

    def __init__(self, tensors: Iterable[Tensor], values: Values) -> None:
        super().__init__()
        self._values = values
        self._tensors = [tensor for tensor in tensors if _is_writable(tensor)]
        self._by_storage: dict[object, list[Tensor]] | None = None
        self._has_copied = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.before(func, args, kwargs)
        return func(*args, **kwargs)

    def before(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        targets = written_by(func, args, kwargs)
        if not targets or is_in_a_transform():  # a transform refuses to write to outer tensors
            return
        for target in targets:
            for tensor in self._sharing_memory_with(target):
                if not needs_copy(tensor):
                    with not_intercepted():  # a probe would make the copy a fake one
                        self._values.add([tensor])
                    self._has_copied = True
                _changing[tensor] = _changing.get(tensor, False) or assigns_data(func)

    def finish_pass(self) -> None:
        """Raise `UncopiedTensor` if the pass has changed one. Its other copies lack that tensor."""
        self._by_storage = None  # offloading may move the weights before the next
        if self._has_copied:
            raise UncopiedTensor

    def _sharing_memory_with(self, target: Tensor) -> list[Tensor]:
        if self._by_storage is None:
            self._by_storage = {}
            for tensor in self._tensors:
                self._by_storage.setdefault(tensor.untyped_storage(), []).append(tensor)
        return self._by_storage.get(target.untyped_storage(), [])


def _is_writable(tensor: Tensor) -> bool:
    """torch refuses to write to an expanded tensor, or to an inference tensor outside that mode."""
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        return False
    return tensor.layout == torch.strided and 0 not in tensor.stride()
