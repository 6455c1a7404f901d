"""One reusable block of scratch memory for each device."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from scrimp.errors import InputError
from scrimp.memory._devices import Device, DeviceName, get_device


class Workspace:
    """A block of scratch memory that grows to the largest request, never to the sum of requests.

    Get a device's workspace from `scrimp.workspace`. Borrowed memory has undefined contents at the
    start of a loan, and loses its contents at the end. If the block is already on loan, a nested
    call or another thread gets a separate allocation that lasts for its own loan. On CUDA, a
    borrower's stream waits for the previous borrower's work.

    Args:
        device: The device that holds the block.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._block: Tensor | None = None
        self._lent = threading.Lock()
        self._follow_last_loan: Callable[[], None] = lambda: None

    @property
    def nbytes(self) -> int:
        """The size in bytes of the block that is kept between loans, or 0 if there is none."""
        block = self._block
        return 0 if block is None else block.numel()

    @contextmanager
    def borrow(self, nbytes: int) -> Iterator[Tensor]:
        """Lend scratch memory for the duration of a `with` block.

        Args:
            nbytes: The number of bytes to borrow.

        Yields:
            An uninitialised 1-D uint8 tensor of `nbytes` elements on the workspace's device.

        Raises:
            InputError: If `nbytes` is negative.
        """
        if nbytes < 0:
            raise InputError(f"Cannot borrow {nbytes} bytes: the size must not be negative.")
        if not self._lent.acquire(blocking=False):
            yield self._allocate(nbytes)
            return
        try:
            if self._block is None or self.nbytes < nbytes:
                self._drop()  # free the old block first, so that both are never held at once
                self._block = self._allocate(nbytes)
            self._follow_last_loan()
            try:
                # `data` is free of whatever autograd history an earlier borrower left.
                yield self._block.data[:nbytes]
            finally:
                self._follow_last_loan = self._device.fence(self._block)
        finally:
            self._lent.release()

    def release(self, *, to_cache: bool = False) -> None:
        """Return the block's memory to the system. Do nothing if the block is on loan.

        Args:
            to_cache: Leave the memory with torch's allocator for reuse, which is faster on a GPU.
        """
        if self._lent.acquire(blocking=False):
            try:
                if to_cache:
                    self._block = None
                self._drop()
            finally:
                self._lent.release()

    def _drop(self) -> None:
        if self._block is not None:
            self._block = None
            self._device.release_cached()  # or the allocator would keep it beside its successor

    def _allocate(self, nbytes: int) -> Tensor:
        with torch.inference_mode(False):  # inference tensors are read-only outside that mode
            return torch.empty(nbytes, dtype=torch.uint8, device=self._device.torch)


_workspaces: dict[Device, Workspace] = {}


def workspace(device: DeviceName = "cpu") -> Workspace:
    """Return the scratch memory that the whole process shares on `device`.

    Args:
        device: "cpu", "cuda", "cuda:N", "auto" or a `torch.device`.

    Returns:
        The device's `Workspace`. Every call for the same device returns the same object.

    Raises:
        InputError: If `device` is not the CPU or an available CUDA GPU.
    """
    target = get_device(device)
    return _workspaces.setdefault(target, Workspace(target))
