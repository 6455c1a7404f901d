"""Letting a framework load a mapped checkpoint by itself, without the file becoming resident."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from scrimp.memory.storage._store import Store
from scrimp.utils._pytree import map_tensors, tensors_in


@contextmanager
def copying_in_slices(store: Store) -> Iterator[None]:
    """Inside the context, `load_state_dict` reads a tensor of a mapped file a slice at a time."""
    with store.checkpoints.including([]), _SlicedCopies(store):
        yield


def unmapped(state: Any, store: Store) -> Any:
    """Return a copy of a state dict in memory, and leave none of its file's pages resident."""

    def copied(tensor: Tensor) -> Tensor:
        if not _is_mapped(tensor):
            return tensor
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        store.checkpoints.copy(copy, tensor)
        if tensor.is_contiguous():
            return copy
        # A fused optimizer needs a state to have the strides of its weight.
        return torch.empty_like(tensor).copy_(copy)

    with store.checkpoints.including(filter(_is_mapped, tensors_in(state))):
        return map_tensors(state, copied)


class _SlicedCopies(TorchFunctionMode):
    def __init__(self, store: Store) -> None:
        super().__init__()
        self._store = store

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not Tensor.copy_ or not _is_mapped(args[1]):
            return func(*args, **kwargs or {})
        target, source = args[:2]
        self._store.checkpoints.add([source])
        if target.shape == source.shape and target.is_contiguous() and source.is_contiguous():
            self._store.copy(target.detach(), source)
        else:
            target.copy_(self._store.on_host(source))
        return target


def _is_mapped(value: object) -> bool:
    if type(value) is not Tensor or not value.is_cpu or value.is_sparse:
        return False
    return not value.untyped_storage().resizable()
