"""Storage for arrays that do not fit in the budget: disk for a CPU, host memory for a GPU."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch
from torch import Tensor

from scrimp.memory import _host
from scrimp.memory._devices import Cuda, Device
from scrimp.memory._sizes import format_size
from scrimp.memory._windows import WINDOW, Offloaded
from scrimp.utils._files import writing_to

_IN_RAM = ("tmpfs", "ramfs", "devtmpfs", "rootfs", "hugetlbfs")


class OffloadStorage:
    """The storage for one device's offloaded arrays.

    `folder` need not exist yet, because only its file system matters.
    """

    def __init__(self, device: Device, folder: Path) -> None:
        self._device = device
        folder = folder.resolve()
        self._folder = next(path for path in (folder, *folder.parents) if path.is_dir())

    def obstacle(self, nbytes: int, saved_bytes: int) -> str | None:
        """Return the reason why `nbytes` cannot be offloaded, or None if they can.

        A disk must also have room for the `saved_bytes` that saves will add.
        """
        if not self._device.is_host:
            place, free = "host memory", _host.available_bytes() - _host.resident_bytes()
        elif is_in_ram(self._folder):
            return f"{self._folder} is kept in RAM; put --out on a disk"
        elif not os.access(self._folder, os.W_OK):
            return f"{self._folder} cannot be written; give another --out"
        else:
            place, free = str(self._folder), shutil.disk_usage(self._folder).free
            nbytes += saved_bytes
        if free >= nbytes:
            return None
        return f"{place} has {format_size(free)} free of the {format_size(nbytes)} that it needs"

    def zeros(self, count: int, dtype: torch.dtype) -> Offloaded:
        """Return an offloaded array of `count` zeros."""
        if isinstance(self._device, Cuda):
            return _OnHost(count, dtype, self._device)
        return _OnDisk(count, dtype, self._folder)


def is_in_ram(folder: Path) -> bool:
    """Return whether `folder` is on a file system that is backed by RAM."""
    mounts = [m for m in psutil.disk_partitions(all=True) if folder.is_relative_to(m.mountpoint)]
    # If two mounts have the same mount point, the later mount hides the earlier.
    mount = max(reversed(mounts), key=lambda m: len(m.mountpoint), default=None)
    return mount is not None and (
        mount.fstype in _IN_RAM or mount.device.startswith(("/dev/zram", "/dev/ram"))
    )


class _OnDisk(Offloaded):
    """An array in an unnamed file, which the system removes however the process ends.

    The file is read and written but never mapped, because mapped pages count as resident.
    """

    def __init__(self, count: int, dtype: torch.dtype, folder: Path) -> None:
        super().__init__(count, dtype, torch.device("cpu"))
        self._folder = folder
        with writing_to(folder):
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
            self._file.truncate(count * dtype.itemsize)
            if count and hasattr(os, "posix_fallocate"):  # reserve the disk space up front
                os.posix_fallocate(self._file.fileno(), 0, count * dtype.itemsize)

    def windows(self, changing: bool) -> Iterator[Tensor]:
        buffer = torch.empty(min(WINDOW, self.count), dtype=self.dtype, device=self.device)
        for start in range(0, self.count, WINDOW):
            window = buffer[: self.count - start]
            self._file.seek(start * self.dtype.itemsize)
            self._file.readinto(window.numpy().data)
            yield window
            if changing:
                with writing_to(self._folder):
                    self._file.seek(start * self.dtype.itemsize)
                    self._file.write(window.numpy().data)
                    self._file.flush()


class _OnHost(Offloaded):
    """A GPU's array, kept in pinned host memory.

    Two buffers take turns. While the GPU computes on one, a side stream writes the other back and
    fills it with the next window.
    """

    def __init__(self, count: int, dtype: torch.dtype, card: Cuda) -> None:
        super().__init__(count, dtype, card.torch)
        self._card, size = card, card.profile.window_elements
        # torch rounds a pinned allocation up to a power of two, so each window has its own.
        self._parts = [
            torch.zeros(min(size, count - start), dtype=dtype, device="cpu", pin_memory=True)
            for start in range(0, count, size)
        ]

    def windows(self, changing: bool) -> Iterator[Tensor]:
        if not (parts := self._parts):
            return
        buffers = [torch.empty_like(part, device=self.device) for part in parts[:2]]
        windows = [buffers[index % 2][: len(part)] for index, part in enumerate(parts)]
        await_window = await_all = self._card.copy_aside(windows[0], parts[0])
        try:
            for index, (window, part) in enumerate(zip(windows, parts, strict=True)):
                await_window()
                if index + 1 < len(parts):
                    await_window = self._card.copy_aside(windows[index + 1], parts[index + 1])
                    await_all = await_window
                yield window
                if changing:
                    await_all = self._card.copy_aside(part, window)
        finally:
            await_all()  # before the allocator can reuse the buffers
