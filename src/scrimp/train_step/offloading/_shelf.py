"""The place for what one pass keeps for later: memory while the plan has room, then the store."""

import math
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from scrimp.train_step.offloading._offloader import Offloader


class Shelf:
    """Without an `offloader`, all stays in memory.

    If it `measures`, it takes the memory that it would with no room, but reads zeros and writes
    nothing.

    Attributes:
        most_bytes: The most that it has held, of what could be offloaded.
    """

    def __init__(
        self, device: torch.device, offloader: Offloader | None, *, measures: bool
    ) -> None:
        self._device = device
        self._offloader = offloader
        self._only_counts = measures and offloader is not None
        self._room = 0
        if offloader and not measures:
            self._room = offloader.placement.kept_activation_bytes
        self._array_bytes = 0
        self._input_bytes = 0
        self.most_bytes = 0

    @property
    def can_offload(self) -> bool:
        return self._offloader is not None

    def keeps_input(self, nbytes: int) -> bool:
        """Count a block's saved input, and return whether it may stay in memory."""
        self._input_bytes += nbytes
        return self._has_room()

    @contextmanager
    def for_a_piece(self) -> Iterator[None]:
        """The inputs that blocks save inside the context are freed by its end."""
        before = self._input_bytes
        try:
            yield
        finally:
            self._input_bytes = before

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Return a new array, whose slices go through `read` and `write`."""
        if self._offloader is None:
            return torch.zeros(shape, dtype=dtype, device=self._device)
        nbytes = math.prod(shape) * dtype.itemsize
        self._array_bytes += nbytes
        stays = self._has_room()
        if self._only_counts:
            array = torch.empty((), dtype=dtype, device="cpu").expand(shape)
        else:
            array = self._offloader.empty(shape, dtype, offloaded=not stays)
        weakref.finalize(array, self._forget, nbytes)
        return array

    def read(self, part: Tensor) -> Tensor:
        """Return a slice's values on the device. One that is there already is itself."""
        if self._offloader is None:
            return part
        if self._only_counts:
            return torch.zeros(part.shape, dtype=part.dtype, device=self._device)
        return self._offloader.store.read(part)

    def write(self, part: Tensor, values: Tensor) -> None:
        if self._offloader is None:
            part.copy_(values)
            return
        values = values.contiguous()
        if not self._only_counts:
            self._offloader.store.write(part, values)

    def _has_room(self) -> bool:
        held = self._array_bytes + self._input_bytes
        self.most_bytes = max(self.most_bytes, held)
        return held <= self._room

    def _forget(self, nbytes: int) -> None:
        self._array_bytes -= nbytes
