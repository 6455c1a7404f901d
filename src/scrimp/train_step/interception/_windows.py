"""Where a piece of a model's call lies in the whole call, whose dropout masks it has to get."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from scrimp.train_step._pieces import WholeCalls, WholeRows

NO_POSITIONS = -1  # in place of their dimension, for an array that is the same for all of them


@dataclass(frozen=True)
class Window:
    """Some of a call's `height` rows, and perhaps only some of their `length` positions."""

    rows: range
    height: int
    positions: range | None = None
    length: int = 0

    def inside(self, outer: "Window | None") -> "Window":
        """Return this window's place in the call of which `outer` is a part."""
        if outer is None:
            return self
        if self.height != len(outer.rows):
            raise WholeRows("its Transformer gets other rows than the module around it")
        rows = outer.rows[self.rows.start : self.rows.stop]
        return replace(self, rows=rows, height=outer.height)

    def locate(
        self, shape: Sequence[int], row_dim: int | None, position_dim: int | None = None
    ) -> tuple[list[int], NDArray[np.int64]]:
        """Return the shape that an array has in the whole call, and each element's index there."""
        whole = list(shape)
        starts = [0] * len(shape)
        if self.positions is not None and position_dim != NO_POSITIONS:
            dim = self._position_dim(shape) if position_dim is None else position_dim
            whole[dim] = self.length
            starts[dim] = self.positions.start
        if row_dim is not None:
            if row_dim >= len(shape) or whole[row_dim] % len(self.rows):
                raise WholeCalls("its dropout does not get the rows of the call")
            each = whole[row_dim] // len(self.rows)
            whole[row_dim] = each * self.height
            starts[row_dim] += each * self.rows.start
        indices = np.zeros(1, np.int64)
        for size, whole_size, start in zip(shape, whole, starts, strict=True):
            indices = (indices[:, None] * whole_size + np.arange(start, start + size)).ravel()
        return whole, indices

    def _position_dim(self, shape: Sequence[int]) -> int:
        """A chunk has one row, so its positions come first or straight after that."""
        assert self.positions is not None
        dim = 1 if len(shape) > 1 and shape[0] == 1 else 0
        if math.prod(shape[: dim + 1]) != len(self.positions):
            raise WholeRows("its dropout does not get the positions in order")
        return dim
