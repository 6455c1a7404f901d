"""Stopping the allocator's cache of freed memory from taking a process over its budget.

Freed memory is worth keeping, as each page that is released has to be faulted in again. But glibc
seldom reuses the gap left by one aligned tensor for the next, so its heap grows to 1.5 times the
size of the tensors in it. A pass therefore checks the process's memory every few MiB, and releases
the cache when it must.
"""

from collections.abc import Callable

from torch import Tensor

from scrimp.memory._devices import Device
from scrimp.memory._sizes import MIB

Check = Callable[[], None]  # a check of the process's memory

_INTERVAL = 4 * MIB  # bytes of results between two checks


def make_room(device: Device, nbytes: float, ceiling: int) -> None:
    """Release cached memory if allocating `nbytes` would take the process over `ceiling`."""
    if device.held_bytes() + nbytes > ceiling:
        device.release_cached()


class MemoryChecks:
    """A trigger that calls `check` at the same points in every pass, forward and backward."""

    def __init__(self, check: Check) -> None:
        self._check = check
        self._unchecked_bytes = 0

    def note(self, result: object, source: object) -> None:
        """Count the result of a forward operation on `source`, and call `check` if it is due."""
        if isinstance(result, tuple) and result:
            result = result[0]
        if not isinstance(result, Tensor) or result.is_nested:
            return
        # A loss is one number, but its temporaries and gradients are as large as the logits.
        is_loss = not result.dim() and result.grad_fn is not None
        sized = source if is_loss and isinstance(source, Tensor) else result
        self._unchecked_bytes += sized.numel() * sized.element_size()
        if self._unchecked_bytes >= _INTERVAL:
            self._unchecked_bytes = 0
            self._check()
            if result.grad_fn is not None:
                result.grad_fn.register_prehook(lambda _: self._check())
