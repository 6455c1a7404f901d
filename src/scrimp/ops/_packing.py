"""Sentences laid end to end, one token a row, with no padding between them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from scrimp.memory._devices import upload
from scrimp.ops._compute import Compute
from scrimp.ops._geometry import padded_width

_MOST_CACHED = 2**18  # slots × heads; larger indices take longer to use than to launch


class Packing:
    """The position of each token in the packed rows, and in the padded batch that attention uses.

    Layers keep only packed rows. The padded batch, (sentences × heads, width, head size), exists
    only during one attention call. A slot is one position of one sentence in it. A few padding rows
    after the packed tokens complete the last matmul tile; they hold finite values and get a zero
    gradient.

    Each of `columns` has one value for each token in its last dimension. It goes to the device, in
    the same copy as the layout, with zeros for the padding rows.
    """

    def __init__(
        self, lengths: Sequence[int], heads: int, compute: Compute, columns: Sequence[NDArray[Any]]
    ) -> None:
        self._compute = compute
        self._heads = heads
        sizes = np.asarray(lengths, np.int64)
        self.sentences = len(sizes)
        self.starts = np.concatenate([[0], np.cumsum(sizes)])  # and then the end
        self.tokens = int(self.starts[-1])
        self.rows = compute.tiling.pad(self.tokens)
        self.width = width = padded_width(int(sizes.max()))

        filled = np.arange(width) < sizes[:, None]
        row_of_slot = np.where(filled, self.starts[:-1, None] + np.arange(width), 0)
        first_head = np.arange(len(sizes))[:, None] * heads * width + np.arange(width)
        part, head = np.ogrid[:3, :heads]
        layout = {
            "bias": np.where(filled, 0, -np.inf).astype(np.float32)[:, None, None, :],
            "slots": row_of_slot[:, None],
            "tokens": first_head[filled][:, None, None],
            "empty": first_head[~filled][:, None, None],
            "packed offsets": (part * heads + head)[:, None, :, None],
            "padded offsets": (part * len(sizes) * heads + head) * width,
        }
        arrays = [*layout.values(), *(zero_padded(column, self.rows) for column in columns)]
        tensors = upload(arrays, compute.arena.device)
        self._layout = dict(zip(layout, tensors, strict=False))
        self.key_bias = self._layout["bias"]  # masks empty slots as keys
        self.columns = tensors[len(layout) :]
        self._indices: dict[tuple[str, int], Tensor] = {}

    def pad(self, packed: Tensor, parts: int) -> Tensor:
        """Convert `parts` side-by-side packed projections into one fp32 padded batch each.

        Empty slots get a copy of the first row. That is harmless, as they are masked as keys and
        unused as queries.
        """
        arena = self._compute.arena
        size = packed.shape[1] // (parts * self._heads)
        padded = arena.take(parts, self.sentences * self._heads, self.width, size)
        with arena.frame():
            index = self._index("slots", parts)
            moved = padded if packed.dtype == padded.dtype else self._compute.take(*padded.shape)
            torch.index_select(packed.view(-1, size), 0, index, out=moved.view(-1, size))
            return padded if moved is padded else padded.copy_(moved)

    def pad_gradient(self, packed: Tensor) -> Tensor:
        """Convert a packed gradient into one padded batch, with zeros in its empty slots."""
        padded = self.pad(packed, 1)[0]
        if self.tokens < self.sentences * self.width:
            with self._compute.arena.frame():
                empty = self._index("empty", 1)
                padded.view(-1, padded.shape[2]).index_fill_(0, empty, 0)
        return padded

    def unpad(self, padded: Tensor, out: Tensor) -> Tensor:
        """Write padded batches to `out` as packed rows, reversing `pad`."""
        arena = self._compute.arena
        parts, *_, size = padded.shape
        with arena.frame():
            index = self._index("tokens", parts)
            slots = arena.cast(padded, out.dtype).view(-1, size)
            torch.index_select(slots, 0, index, out=out[: self.tokens].view(-1, size))
        if self.tokens < self.rows:
            out[self.tokens :].zero_()
        return out

    def _index(self, of: str, parts: int) -> Tensor:
        """Return the index of each head's vector, for moving between the two layouts.

        "slots" indexes the packed rows; "tokens" and "empty" index the padded batches. The index is
        the sum of two small tensors. On a GPU it is cached, which saves each layer the launch.
        """
        if (of, parts) in self._indices:
            return self._indices[of, parts]
        first = self._layout[of]
        if of == "slots":
            offsets = self._layout["packed offsets"][:parts]
            step = parts * self._heads
        else:
            offsets = self._layout["padded offsets"][:parts]
            step = 1
        if first.is_cuda and self.sentences * self.width * self._heads <= _MOST_CACHED:
            return self._indices.setdefault((of, parts), offsets.add(first, alpha=step).view(-1))
        shape = np.broadcast_shapes(first.shape, offsets.shape)
        index = self._compute.arena.take(*shape, dtype=torch.int64)
        return torch.add(offsets, first, alpha=step, out=index).view(-1)


def zero_padded(column: NDArray[Any], rows: int) -> NDArray[Any]:
    """Extend the last dimension to `rows` with zeros."""
    padded = np.zeros((*column.shape[:-1], rows), column.dtype)
    padded[..., : column.shape[-1]] = column
    return padded
