"""Moving slices of offloaded tensors to and from the device that computes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from scrimp.memory import _host
from scrimp.memory._allocator import trim_heap
from scrimp.memory._devices import Cuda, Device
from scrimp.memory._sizes import MIB
from scrimp.memory.storage._mapped import MappedCheckpoints
from scrimp.memory.storage._scratch_file import ScratchFile, extent_of

Pending = Callable[[], Tensor]  # finishes a read that has been started
_HOST_SHARE = 0.8  # of the host's free memory, for a GPU's offloaded tensors
_TRIM_INTERVAL = 4 * MIB  # of copies


class Store:
    """The place for a device's offloaded tensors: a GPU's host memory first, and then `file`.

    All tensors given to it are contiguous and detached. Those that it does not hold are resident.
    """

    def __init__(self, device: Device, file: ScratchFile | None) -> None:
        self.device, self.file, self.checkpoints = device, file, MappedCheckpoints()
        self._card = device if isinstance(device, Cuda) else None
        self._untrimmed_bytes = 0

    def holds(self, tensor: Tensor) -> bool:
        if self._card:
            return tensor.is_cpu
        return extent_of(tensor) is not None or tensor in self.checkpoints

    def host_room(self) -> int:
        """Return how many more bytes can go to host memory instead of the file."""
        if not self._card:
            return 0
        return int(_HOST_SHARE * (_host.available_bytes() - _host.resident_bytes()))

    def empty(self, shape: Sequence[int], dtype: torch.dtype, *, on_host: bool = False) -> Tensor:
        """Return a new offloaded tensor."""
        if on_host:
            return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)
        assert self.file is not None
        return self.file.empty(shape, dtype)

    def slices(self, tensor: Tensor) -> list[slice]:
        """Divide the elements into slices of a few MiB. A matrix is divided between its rows."""
        width = tensor.shape[1] if tensor.dim() == 2 else 1
        size = max(1, self.device.profile.slice_elements // max(1, width)) * max(1, width)
        return [slice(at, min(at + size, tensor.numel())) for at in range(0, tensor.numel(), size)]

    def read_ahead(self, tensor: Tensor) -> None:
        """Start to bring a tensor from the disk to the page cache, which no budget counts."""
        if extent := extent_of(tensor):
            extent.file.read_ahead(extent.offset, extent.nbytes)

    def start_reading(self, tensor: Tensor) -> Pending:
        """Start to bring a tensor to the device, and return at once. A resident one is itself."""
        self.read_ahead(tensor)
        if not self._card or tensor.is_cuda or not tensor.is_pinned():
            return lambda: self.read(tensor)
        return self._uploading(tensor)

    def read(self, tensor: Tensor) -> Tensor:
        """Return a tensor's values on the device. A resident one is itself."""
        if not self.holds(tensor):
            return tensor
        if self._card:
            return self._uploading(tensor if tensor.is_pinned() else self._copied(tensor))()
        return self._copied(tensor)

    def on_host(self, tensor: Tensor) -> Tensor:
        """Return a copy in host memory. Call `finish` first, if a GPU may still be writing it."""
        # glibc may put each copy in another of the heap's gaps, and keep the pages of them all. A
        # pass checks for that itself, but loading and saving run outside any.
        if self._untrimmed_bytes >= _TRIM_INTERVAL:
            trim_heap()
            self._untrimmed_bytes = 0
        self._untrimmed_bytes += tensor.nbytes
        return self._copied(tensor)

    def write(self, tensor: Tensor, values: Tensor) -> None:
        """Copy `values` into a tensor, wherever it is. A GPU may do so after this returns."""
        if extent := extent_of(tensor):
            values = values.to(tensor.dtype).cpu().contiguous()
            extent.file.write(extent.offset, bytes_of(values).data)
        elif self._card and values.is_cuda and tensor.is_pinned():
            self._card.copy_aside(tensor, values.to(tensor.dtype).view(tensor.shape))
        elif values.data_ptr() != tensor.data_ptr():
            tensor.copy_(values.view(tensor.shape))

    def copy(self, target: Tensor, source: Tensor) -> Tensor:
        """Copy a slice at a time, and return `target`."""
        self.finish()
        flat = source.reshape(-1)
        for part in self.slices(source):
            values = flat[part]
            self.write(target.view(-1)[part], self.on_host(values) if values.is_cpu else values)
        return target

    def finish(self) -> None:
        """Wait until the host may read what has been written."""
        if self._card:
            self._card.finish_copies()

    def _copied(self, tensor: Tensor) -> Tensor:
        pins = bool(self._card)
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=pins)
        if extent := extent_of(tensor):
            extent.file.read(extent.offset, bytes_of(copy).data)
        else:
            self.checkpoints.copy(copy, tensor)
        return copy

    def _uploading(self, pinned: Tensor) -> Pending:
        assert self._card is not None
        copy = torch.empty(pinned.shape, dtype=pinned.dtype, device=self.device.torch)
        wait = self._card.copy_aside(copy, pinned)

        def arrived() -> Tensor:
            wait()
            return copy

        return arrived


def bytes_of(tensor: Tensor) -> Any:
    """Return a NumPy view of the bytes of a contiguous tensor on the host."""
    return tensor.detach().reshape(-1).view(torch.uint8).numpy()
