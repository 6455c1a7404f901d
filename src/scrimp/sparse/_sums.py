"""The gradient of an embedding table, stored only for the rows that were used."""

import torch
from torch import Tensor

from scrimp.memory._linux import prefer_huge_pages
from scrimp.sparse._rows import add_rows_


def scattered(unwritten: Tensor) -> Tensor:
    """Request huge pages for a CPU tensor that has not been written yet, and return the tensor.

    With small pages, each read of a random row of a large table misses the TLB.
    """
    if unwritten.is_cpu:
        prefer_huge_pages(unwritten.data_ptr(), unwritten.nbytes)
    return unwritten


class RowSums:
    """An accumulator of row gradients.

    It holds an index with one entry for each row of the table, and space for the most rows that
    were ever used at once. Adding and clearing take time in proportion to the rows involved, not to
    the size of the table.
    """

    def __init__(self, table: Tensor, room: int = 0) -> None:
        self._slot_of_row = scattered(table.new_empty(len(table), dtype=torch.int64)).fill_(-1)
        self._rows = self._slot_of_row.new_zeros(room)
        self._values = table.new_zeros(room, table.shape[1])
        self._count = 0

    @property
    def rows(self) -> Tensor:
        return self._rows[: self._count]

    @property
    def values(self) -> Tensor:
        return self._values[: self._count]

    def add(self, rows: Tensor, values: Tensor) -> None:
        fresh = torch.unique(rows[self._slot_of_row.index_select(0, rows) < 0])
        start = self._count
        end = self._count + len(fresh)
        if end > len(self._rows):
            # A quarter more than is needed, so that a slowly rising count seldom copies.
            room = min(end + end // 4, len(self._slot_of_row))
            self._rows = _grown(self.rows, room)
            self._values = _grown(self.values, room)
        self._rows[start:end] = fresh
        self._count = end
        self._slot_of_row.index_copy_(0, fresh, torch.arange(start, end, device=rows.device))
        add_rows_(self._values, self._slot_of_row.index_select(0, rows), values)

    def clear(self) -> None:
        self._slot_of_row.index_fill_(0, self.rows, -1)
        self.values.zero_()
        self._count = 0


def _grown(tensor: Tensor, room: int) -> Tensor:
    """Return a copy of `tensor`, padded with zeros to `room` rows."""
    with torch.inference_mode(False):  # a rank may serve other ranks while in inference mode
        larger = tensor.new_zeros(room, *tensor.shape[1:])
    larger[: len(tensor)] = tensor
    return larger
