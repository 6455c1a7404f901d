"""Sentences laid end to end, one token a row, with no padding between them."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from scrimp.ops._compute import Compute
from scrimp.ops._geometry import padded_width


class Packing:
    """The position of each token in the packed rows, and in the padded batch that attention uses.

    Layers keep only packed rows. The padded batch, (sentences × heads, width, head size), exists
    only during one attention call. A slot is one position of one sentence in it. A few padding rows
    after the packed tokens complete the last matmul tile; they hold finite values and get a zero
    gradient.
    """

    def __init__(self, lengths: Sequence[int], compute: Compute) -> None:
        self._compute = compute
        sizes = np.asarray(lengths, np.int64)
        starts = np.cumsum(sizes) - sizes
        self.sentences = len(sizes)
        self.tokens = int(sizes.sum())
        self.rows = compute.tiling.pad(self.tokens)
        self.width = padded_width(int(sizes.max()))

        filled = np.arange(self.width) < sizes[:, None]
        self.sentence_of_token, self.position_of_token = np.nonzero(filled)
        self._places = {"tokens": np.nonzero(filled), "empty": np.nonzero(~filled)}
        self._indices: dict[tuple[str, int, int], tuple[Tensor, Tensor, tuple[int, ...]]] = {}
        self._row_of_slot = np.where(filled, starts[:, None] + np.arange(self.width), 0)
        bias = np.where(filled, 0, -np.inf).astype(np.float32)
        self.key_bias = self._on_device(bias[:, None, None, :])  # masks empty slots as keys

    def fill(self, per_token: NDArray[np.integer], pad_value: int = 0) -> NDArray[np.int64]:
        """Extend one value per token to one per row, with `pad_value` in the padding rows."""
        per_row = np.full(self.rows, pad_value, np.int64)
        per_row[: self.tokens] = per_token
        return per_row

    def column(self, per_token: NDArray[np.integer], pad_value: int = 0) -> Tensor:
        """Return the result of `fill` as a tensor on the device."""
        return self._on_device(self.fill(per_token, pad_value))

    def pad(self, packed: Tensor, parts: int, heads: int) -> Tensor:
        """Convert `parts` side-by-side packed projections into one fp32 padded batch each.

        Empty slots get a copy of the first row. That is harmless, as they are masked as keys and
        unused as queries.
        """
        arena, size = self._compute.arena, packed.shape[1] // (parts * heads)
        padded = arena.take(parts, self.sentences * heads, self.width, size)
        with arena.frame():
            index = self._index("slots", parts, heads)
            moved = padded if packed.dtype == padded.dtype else self._compute.take(*padded.shape)
            torch.index_select(packed.view(-1, size), 0, index, out=moved.view(-1, size))
            return padded.copy_(moved)

    def pad_gradient(self, packed: Tensor, heads: int) -> Tensor:
        """Convert a packed gradient into one padded batch, with zeros in its empty slots."""
        padded = self.pad(packed, 1, heads)[0]
        if self.tokens < self.sentences * self.width:
            with self._compute.arena.frame():
                empty = self._index("empty", 1, heads)
                padded.view(-1, padded.shape[2]).index_fill_(0, empty, 0)
        return padded

    def unpad(self, padded: Tensor, out: Tensor) -> Tensor:
        """Write padded batches to `out` as packed rows, reversing `pad`."""
        arena, (parts, count, _, size) = self._compute.arena, padded.shape
        with arena.frame():
            index = self._index("tokens", parts, count // self.sentences)
            slots = arena.cast(padded, out.dtype).view(-1, size)
            torch.index_select(slots, 0, index, out=out[: self.tokens].view(-1, size))
        if self.tokens < self.rows:
            out[self.tokens :].zero_()
        return out

    def _index(self, of: str, parts: int, heads: int) -> Tensor:
        """Return the index of each head's vector, for moving between the two layouts.

        "slots" indexes the packed rows; "tokens" and "empty" index the padded batches. The index is
        the sum of two small tensors, which are cached because every layer needs them.
        """
        if (key := (of, parts, heads)) not in self._indices:
            part, head = np.ogrid[:parts, :heads]
            if of == "slots":
                first = self._row_of_slot[:, None] * parts * heads
                offsets = (part * heads + head)[:, None, :, None]
            else:
                sentences, positions = self._places[of]
                first = (sentences * heads * self.width + positions)[:, None, None]
                offsets = (part * self.sentences * heads + head) * self.width
            shape = np.broadcast_shapes(first.shape, offsets.shape)
            self._indices[key] = self._on_device(first), self._on_device(offsets), shape
        left, right, shape = self._indices[key]
        index = self._compute.arena.take(*shape, dtype=torch.int64)
        return torch.add(left, right, out=index).view(-1)

    def _on_device(self, array: NDArray[np.generic]) -> Tensor:
        return torch.from_numpy(array).to(self._compute.arena.device)
