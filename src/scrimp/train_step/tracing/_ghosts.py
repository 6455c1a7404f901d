"""Tensors that have a shape and a device, and no memory. Only this file makes such a subclass.

A probe's fake tensors would not do for a whole batch, because on a GPU the largest one is real.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from scrimp.errors import ScrimpError
from scrimp.utils._pytree import map_tensors

HAS_GHOSTS = hasattr(Tensor, "_make_wrapper_subclass")
# The storages of living ghosts that depend on neither rows nor weights. A model may cache them.
TABLES: weakref.WeakSet[Any] = weakref.WeakSet()


class Ghost(Tensor):
    """A tensor with no values.

    Attributes:
        twin: A tensor of the same layout on the meta device. Views share its storage.
    """

    twin: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, twin: Tensor, device: torch.device) -> "Ghost":
        ghost: Ghost = Tensor._make_wrapper_subclass(
            cls,
            twin.shape,
            twin.stride(),
            twin.storage_offset(),
            dtype=twin.dtype,
            device=device,
            storage_size=twin.untyped_storage().nbytes(),
        )
        ghost.twin = twin
        return ghost

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """One that outlives its trace, as in a logger, acts as zeros."""
        args, kwargs = map_tensors([args, kwargs or {}], _as_zeros)
        return func(*args, **kwargs)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"tensor(..., size={tuple(self.shape)})"

    def follow_twin(self) -> None:
        """Take the twin's layout, after an operation such as `squeeze_` has changed it."""
        with torch._C._DisableTorchDispatch():
            self.as_strided_(self.twin.shape, self.twin.stride(), self.twin.storage_offset())


def ghost_like(template: Tensor, device: torch.device) -> Ghost:
    """Return a new ghost with the layout of `torch.empty_like(template)`."""
    with torch._C._DisableTorchDispatch():
        twin = torch.empty_like(twin_of(template), device="meta")
    return Ghost(twin, device)


def twin_of(tensor: Tensor) -> Tensor:
    """Return the tensor whose storage identifies this one's memory."""
    return tensor.twin if isinstance(tensor, Ghost) else tensor


def is_table(tensor: Tensor) -> bool:
    return isinstance(tensor, Ghost) and tensor.twin.untyped_storage() in TABLES


def _as_zeros(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Ghost):
        return tensor
    if is_table(tensor):
        raise ScrimpError(
            f"a cache has kept a tensor of shape {tuple(tensor.shape)} from a pass that scrimp only"
            " rehearsed, so it has no values. Keep it in an attribute of the model, or in a"
            " function with functools.cache."
        )
    return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
