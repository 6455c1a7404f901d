"""Sentences laid end to end, one token a row, with no padding between them."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from scrimp.nn._compute import Compute
from scrimp.nn._geometry import grid_width


class Packing:
    """Where each token sits: in the packed rows, and in the grid that attention works on.

    Layers keep only packed rows. The grid, (sentences × heads, width, head size), exists while
    one attention call runs. A few filler rows at the end complete the last tile of the matrix
    products; they hold finite values and get a zero gradient.
    """

    def __init__(self, lengths: Sequence[int], compute: Compute) -> None:
        self._compute = compute
        sizes = np.asarray(lengths, np.int64)
        starts = np.cumsum(sizes) - sizes
        self.sentences = len(sizes)
        self.tokens = int(sizes.sum())
        self.rows = compute.tiling.pad(self.tokens)
        self.width = grid_width(int(sizes.max()))

        filled = np.arange(self.width) < sizes[:, None]
        self.sentence_of_token, self.position_of_token = np.nonzero(filled)
        self._slot_of_token = self._on_device(np.flatnonzero(filled))
        self._row_of_slot = self._on_device(
            np.where(filled, starts[:, None] + np.arange(self.width), 0).ravel()
        )
        self._empty_slots = self._on_device(np.flatnonzero(~filled))
        bias = np.where(filled, 0, -np.inf).astype(np.float32)
        self.key_bias = self._on_device(bias[:, None, None, :])  # hides empty slots as keys

    def fill(self, per_token: NDArray[np.integer], filler: int = 0) -> NDArray[np.int64]:
        """One value for each row, from one for each token."""
        per_row = np.full(self.rows, filler, np.int64)
        per_row[: self.tokens] = per_token
        return per_row

    def column(self, per_token: NDArray[np.integer], filler: int = 0) -> Tensor:
        return self._on_device(self.fill(per_token, filler))

    def to_grid(self, packed: Tensor, parts: int, heads: int) -> Tensor:
        """Spread `parts` side-by-side projections over as many fp32 grids, zero where empty."""
        stack = self._compute.stack
        size = packed.shape[1] // (parts * heads)
        grids = stack.take(parts, self.sentences, heads, self.width, size)
        with stack.frame():
            slots = self._compute.take(self.sentences * self.width, packed.shape[1])
            torch.index_select(packed, 0, self._row_of_slot, out=slots)
            slots.index_fill_(0, self._empty_slots, 0)
            by_head = slots.view(self.sentences, self.width, parts, heads, size)
            grids.copy_(by_head.permute(2, 0, 3, 1, 4))
        return grids.flatten(1, 2)

    def from_grid(self, grids: Tensor, out: Tensor) -> Tensor:
        """The inverse of `to_grid`."""
        with self._compute.stack.frame():
            by_slot = grids.view(len(grids), self.sentences, -1, *grids.shape[2:])
            by_slot = by_slot.permute(1, 3, 0, 2, 4)
            slots = self._compute.take(*by_slot.shape).copy_(by_slot).view(-1, out.shape[1])
            torch.index_select(slots, 0, self._slot_of_token, out=out[: self.tokens])
        out[self.tokens :].zero_()
        return out

    def _on_device(self, array: NDArray[np.generic]) -> Tensor:
        return torch.from_numpy(array).to(self._compute.stack.device)
