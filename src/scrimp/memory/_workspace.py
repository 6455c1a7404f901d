"""One block of scratch memory for each device, lent to whoever needs it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from scrimp.errors import InputError
from scrimp.memory._devices import Device, DeviceName, get_device


class Workspace:
    """Scratch that grows to the largest request, never to their sum.

    A loan's contents are undefined at the start and lost at the end. A borrower that arrives
    while the block is out, from a nested call or another thread, gets memory of its own for the
    length of its loan. On CUDA, a borrower's stream waits for the previous borrower's work.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._block: Tensor | None = None
        self._lent = threading.Lock()
        self._follow_last_loan: Callable[[], None] = lambda: None

    @property
    def nbytes(self) -> int:
        """The size of the block that is kept between loans."""
        block = self._block
        return 0 if block is None else block.numel()

    @contextmanager
    def borrow(self, nbytes: int) -> Iterator[Tensor]:
        """Lend a 1-D uint8 tensor of `nbytes` for the length of the block."""
        if nbytes < 0:
            raise InputError(f"Cannot borrow {nbytes} bytes: the size must not be negative.")
        if not self._lent.acquire(blocking=False):
            yield self._allocate(nbytes)
            return
        try:
            if self._block is None or self.nbytes < nbytes:
                self._drop()  # first, so that the old and the new are never held together
                self._block = self._allocate(nbytes)
            self._follow_last_loan()
            try:
                # `data` is free of whatever autograd history an earlier borrower left.
                yield self._block.data[:nbytes]
            finally:
                self._follow_last_loan = self._device.fence(self._block)
        finally:
            self._lent.release()

    def release(self) -> None:
        """Give the block back to the system, unless it is out on loan."""
        if self._lent.acquire(blocking=False):
            try:
                self._drop()
            finally:
                self._lent.release()

    def _drop(self) -> None:
        if self._block is not None:
            self._block = None
            self._device.release_cached()

    def _allocate(self, nbytes: int) -> Tensor:
        with torch.inference_mode(False):  # or later borrowers outside it could not write
            return torch.empty(nbytes, dtype=torch.uint8, device=self._device.torch)


_workspaces: dict[Device, Workspace] = {}


def workspace(device: DeviceName = "cpu") -> Workspace:
    """The workspace of `device`."""
    target = get_device(device)
    return _workspaces.setdefault(target, Workspace(target))
