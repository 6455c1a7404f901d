"""The gradients of weights whose `.grad` would not fit."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from scrimp.memory.storage._store import Store

_BUCKETS = 256  # in the sketch of one slice; its norm is then right to about 5%


class OffloadedGradient:
    """A weight's gradient, kept in a store and handled a slice at a time.

    Zeroing and scaling it touch no data, and its norm is summed as it is written.
    """

    def __init__(self, store: Store, values: Tensor) -> None:
        self._store = store
        self.values = values
        self.clear()

    def __bool__(self) -> bool:
        """Return whether it has been given any value, as a `.grad` that is not None has."""
        return bool(self._squares)

    def clear(self) -> None:
        self._squares: dict[int, Tensor] = {}  # of each slice that has been written, by its start
        self._scale: Tensor | float = 1.0

    def add(self, part: slice, values: Tensor) -> None:
        """Add to one of the store's slices. `values` is the caller's no longer."""
        if part.start in self._squares:
            values.add_(self.read(part))
        self._write(part, values)

    def multiply(self, factor: Tensor | float) -> None:
        self._scale = self._scale * factor

    def change(self, in_place: Callable[[Tensor], object]) -> None:
        """Call `in_place` on each slice, and keep what it leaves there."""
        for part in self._store.slices(self.values):
            values = self.read(part)
            in_place(values)
            self._write(part, values)
        self._scale = 1.0

    def read(self, part: slice) -> Tensor:
        return self.start_reading(part)()

    def start_reading(self, part: slice) -> Callable[[], Tensor]:
        """Start to read any of the store's slices, or all of them together."""
        store = self._store
        flat = self.values.view(-1)
        inside = [
            each for each in store.slices(self.values) if part.start <= each.start < part.stop
        ]
        if len(inside) > 1:
            return lambda: torch.cat([self.read(each) for each in inside])
        if part.start not in self._squares:
            size = part.stop - part.start
            return lambda: torch.zeros(size, dtype=flat.dtype, device=store.device.torch)
        pending = store.start_reading(flat[part])
        scale = self._scale
        if isinstance(scale, float) and scale == 1:
            return pending
        return lambda: pending().mul_(scale)

    def norm(self) -> Tensor:
        return torch.stack(list(self._squares.values())).double().sum().sqrt() * self._scale

    def _write(self, part: slice, values: Tensor) -> None:
        exact = values.to(torch.promote_types(values.dtype, torch.float32))
        self._squares[part.start] = exact.dot(exact)
        self._store.write(self.values.view(-1)[part], values)


class Sketches:
    """Count sketches of gradients, which stand in for them in the check of a split.

    A sketch is linear in its gradient and has about the same norm, so it shows whether two sums are
    equal. It is thousands of times smaller, and so nothing needs to be written.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._signs = torch.empty(0, device="cpu")
        self.of: dict[Tensor, Tensor] = {}

    def add(self, weight: Tensor, part: slice, values: Tensor) -> None:
        if len(self._signs) < len(values):
            signs = np.random.default_rng(0).integers(2, size=len(values), dtype=np.int8) * 2 - 1
            self._signs = torch.from_numpy(signs).to(values.device)
        slices = self._store.slices(weight)
        exact = torch.promote_types(values.dtype, torch.float32)
        if weight not in self.of:
            self.of[weight] = values.new_zeros(len(slices), _BUCKETS, dtype=exact)
        signed = F.pad(values.mul_(self._signs[: len(values)]), (0, -len(values) % _BUCKETS))
        self.of[weight][slices.index(part)] += signed.view(-1, _BUCKETS).sum(0, dtype=exact)
