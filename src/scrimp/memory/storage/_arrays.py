"""Offloaded flat arrays, which are visited from start to end in windows that reuse a buffer."""

from collections.abc import Iterator

import torch
from torch import Tensor

from scrimp.memory._devices import Cuda
from scrimp.memory._windows import WINDOW, Offloaded, bytes_of
from scrimp.memory.storage._scratch_file import ScratchFile


class FileArray(Offloaded):
    """A CPU's array of zeros in a scratch file."""

    def __init__(self, count: int, dtype: torch.dtype, file: ScratchFile) -> None:
        super().__init__(count, dtype, torch.device("cpu"))
        self._extent = file.zeros(count * dtype.itemsize)

    def windows(self, changing: bool) -> Iterator[Tensor]:
        file = self._extent.file
        buffer = torch.empty(min(WINDOW, self.count), dtype=self.dtype, device=self.device)
        for start in range(0, self.count, WINDOW):
            window = buffer[: self.count - start]
            offset = self._extent.offset + start * self.dtype.itemsize
            memory = bytes_of(window).data
            file.read(offset, memory)
            yield window
            if changing:
                file.write(offset, memory)


class PinnedArray(Offloaded):
    """A GPU's array of zeros in pinned host memory.

    Two buffers take turns. While the GPU computes on one, a side stream writes the other back and
    fills it with the next window.
    """

    def __init__(self, count: int, dtype: torch.dtype, card: Cuda) -> None:
        super().__init__(count, dtype, card.torch)
        self._card = card
        size = card.profile.window_elements
        # torch rounds a pinned allocation up to a power of two, so each window has its own.
        self._parts = [
            torch.zeros(min(size, count - start), dtype=dtype, device="cpu", pin_memory=True)
            for start in range(0, count, size)
        ]

    def windows(self, changing: bool) -> Iterator[Tensor]:
        parts = self._parts
        if not parts:
            return
        buffers = [torch.empty_like(part, device=self.device) for part in parts[:2]]
        windows = [buffers[index % 2][: len(part)] for index, part in enumerate(parts)]
        await_window = self._card.copy_aside(windows[0], parts[0])
        await_all = await_window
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
