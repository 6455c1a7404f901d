"""The one place for what is offloaded, and moving it to and from the device that computes."""

from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from scrimp.memory._devices import Cuda, Device, get_device
from scrimp.memory._growth import GrowthCheck
from scrimp.memory._sizes import MIB
from scrimp.memory._windows import Offloaded, bytes_of
from scrimp.memory.storage._arrays import FileArray, PinnedArray
from scrimp.memory.storage._mapped import MappedCheckpoints
from scrimp.memory.storage._places import host_free_bytes
from scrimp.memory.storage._scratch_file import ScratchFile, extent_of

Pending = Callable[[], Tensor]  # finishes a read that has been started
_HOST_SHARE = 0.8  # of the host's free memory, for a GPU's offloaded tensors
_GROWTH = 4 * MIB  # of freed copies that the allocator may keep


class Store:
    """The place for a device's offloaded tensors: a GPU's host memory first, and then `file`.

    All tensors given to it are contiguous and detached. Those that it does not hold are resident.

    Attributes:
        read_bytes: All that it has read from any file, such as a model's own.
        written_bytes: All that it has written to any.
    """

    def __init__(self, device: Device, file: ScratchFile | None) -> None:
        self.device = device
        self.file = file
        self.checkpoints = MappedCheckpoints()
        self.read_bytes = 0
        self.written_bytes = 0
        self._card = device if isinstance(device, Cuda) else None

    def holds(self, tensor: Tensor) -> bool:
        if self._card:
            return tensor.is_cpu
        return extent_of(tensor) is not None or tensor in self.checkpoints

    def host_room(self) -> int:
        """Return how many more bytes can go to host memory instead of the file."""
        if not self._card:
            return 0
        return int(_HOST_SHARE * host_free_bytes())

    def empty(self, shape: Sequence[int], dtype: torch.dtype, *, on_host: bool = False) -> Tensor:
        """Return a new offloaded tensor."""
        if on_host:
            return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)
        assert self.file is not None
        return self.file.empty(shape, dtype)

    def zeros(self, count: int, dtype: torch.dtype) -> Offloaded:
        """Return a new offloaded array, for code that needs no tensor and visits it in windows."""
        if self._card:
            return PinnedArray(count, dtype, self._card)
        assert self.file is not None
        return FileArray(count, dtype, self.file)

    def slices(self, tensor: Tensor) -> list[slice]:
        """Divide the elements into slices of a few MiB. A matrix is divided between its rows."""
        width = max(1, tensor.shape[1]) if tensor.dim() == 2 else 1
        size = max(1, self.device.profile.slice_elements // width) * width
        count = tensor.numel()
        return [slice(start, min(start + size, count)) for start in range(0, count, size)]

    def read_ahead(self, tensor: Tensor) -> None:
        """Start to bring a tensor from the disk to the page cache, which no budget counts."""
        extent = extent_of(tensor)
        if extent:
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
        if not self._card:
            return self._copied(tensor)
        pinned = tensor if tensor.is_pinned() else self._copied(tensor)
        return self._uploading(pinned)()

    def on_host(self, tensor: Tensor) -> Tensor:
        """Return a copy in host memory. Call `finish` first, if a GPU may still be writing it."""
        self._check_growth()
        return self._copied(tensor)

    def write(self, tensor: Tensor, values: Tensor) -> None:
        """Copy `values` into a tensor, wherever it is. A GPU may do so after this returns."""
        extent = extent_of(tensor)
        if extent:
            values = values.to(tensor.dtype).cpu().contiguous()
            extent.file.write(extent.offset, bytes_of(values).data)
            self.written_bytes += extent.nbytes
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

    @cached_property
    def _check_growth(self) -> GrowthCheck:
        """A pass checks the process's memory itself, but loading and saving run outside any."""
        return GrowthCheck(get_device("cpu"), _GROWTH, lasting=True)

    def _copied(self, tensor: Tensor) -> Tensor:
        pins = bool(self._card)
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=pins)
        extent = extent_of(tensor)
        if extent or tensor in self.checkpoints:
            self.read_bytes += tensor.nbytes
        if extent:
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
