"""Keeping what an allocator holds for reuse from taking a process over its budget.

Freed memory is worth keeping, as each page that is given back has to be faulted in again. But glibc
seldom reuses the gap of one aligned tensor for the next, and its heap grows to half as much again
as the tensors in it. So a pass looks at the process every few MiB, and gives back when it must.
"""

from collections.abc import Callable

from torch import Tensor

from scrimp.memory._devices import Device
from scrimp.memory._sizes import MIB

_INTERVAL = 4 * MIB  # of results


def make_room(device: Device, nbytes: float, ceiling: int) -> None:
    if device.held_bytes() + nbytes > ceiling:
        device.release_cached()


class MemoryChecks:
    """Calls `check` at the same places in every pass, forward and backward."""

    def __init__(self, check: Callable[[], None]) -> None:
        self._check, self._since = check, 0

    def note(self, result: object) -> None:
        """Call it with the result of each forward operation."""
        if isinstance(result, tuple) and result:
            result = result[0]
        if isinstance(result, Tensor) and not result.is_nested:
            self._since += result.numel() * result.element_size()
            if self._since >= _INTERVAL:
                self._since = 0
                self._check()
                if result.grad_fn is not None:
                    result.grad_fn.register_prehook(lambda _: self._check())
