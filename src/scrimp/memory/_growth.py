"""Keeping the allocator's cache from growing during work whose own size is steady."""

from scrimp.memory._devices import Device


class GrowthCheck:
    """A check that releases the cache whenever the process has grown by `nbytes` since it last did.

    After a pass the heap is full of gaps. glibc may put each new tensor in another of them and keep
    the pages of them all, so even work of a steady size keeps touching new pages.

    A check that is `lasting` outlives one piece of work. The process may shrink between two, so it
    counts growth from the lowest size that it has seen.
    """

    def __init__(self, device: Device, nbytes: int, *, lasting: bool = False) -> None:
        self._device = device
        self._nbytes = nbytes
        self._is_lasting = lasting
        self._start = device.held_bytes() if device.is_host else 0

    def __call__(self) -> None:
        if not self._device.is_host:  # a GPU's allocator keeps to the budget by itself
            return
        held = self._device.held_bytes()
        if held > self._start + self._nbytes:
            self._device.release_cached()
            self._start = self._device.held_bytes()
        elif self._is_lasting:
            self._start = min(self._start, held)
