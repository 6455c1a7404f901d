"""Row-sparse matrices: a few rows have values, and all the other rows are zero."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from numbers import Integral

import torch
from torch import Tensor

from scrimp.errors import InputError


class Rows:
    """A row-sparse matrix, in which `values[i]` belongs in row `rows[i]` and other rows are zero.

    A row may be listed more than once, and its values then add up.

    Args:
        rows: Row ids from 0 to `height - 1`, of shape (count,).
        values: The values of those rows, of shape (count, width).
        height: The number of rows in the whole matrix.

    Attributes:
        rows: The row ids, as an int64 tensor on the device of `values`.
        values: The values, as a tensor.
        height: The number of rows in the whole matrix.

    Raises:
        InputError: If `height` or a row id is not a whole number in range, or the shapes of `rows`
            and `values` do not match.
    """

    def __init__(
        self, rows: Tensor | Sequence[int], values: Tensor | Sequence[Sequence[float]], height: int
    ) -> None:
        self.values = torch.as_tensor(values)
        self.rows = checked_ids(torch.as_tensor(rows, device=self.values.device), height)
        self.height = height
        if self.rows.dim() != 1 or self.values.dim() < 1 or len(self.values) != len(self.rows):
            raise InputError(
                "Expected rows (count,) and values (count, width), but got "
                f"{tuple(self.rows.shape)} and {tuple(self.values.shape)}."
            )

    def __repr__(self) -> str:
        return f"Rows({self.rows!r}, {self.values!r}, height={self.height})"

    @staticmethod
    def from_sparse(tensor: Tensor) -> "Rows":
        """Convert a sparse COO tensor, such as the gradient of `nn.Embedding(sparse=True)`.

        Args:
            tensor: A COO tensor that is sparse in its first dimension only.

        Returns:
            The same matrix, with each row listed once.

        Raises:
            InputError: If `tensor` is not a COO tensor with exactly one sparse dimension.
        """
        if not tensor.is_sparse or tensor.sparse_dim() != 1:
            raise InputError(
                "Expected a COO tensor that is sparse in its rows alone. For a dense one, "
                "pass tensor.to_sparse(1)."
            )
        tensor = tensor.coalesce()
        return Rows(tensor.indices()[0], tensor.values(), len(tensor))

    def to_sparse(self) -> Tensor:
        """Convert to a sparse COO tensor.

        Returns:
            An uncoalesced tensor that torch's optimizers accept as a gradient.
        """
        shape = self.height, *self.values.shape[1:]
        return torch.sparse_coo_tensor(self.rows[None], self.values, shape, check_invariants=False)

    def to_dense(self) -> Tensor:
        """Convert to a dense tensor.

        Returns:
            The whole matrix, of shape (height, width), with repeated rows summed.
        """
        dense = self.values.new_zeros(self.height, *self.values.shape[1:])
        return add_rows_(dense, self.rows, self.values)

    def split(self, sections: Sequence[int]) -> list["Rows"]:
        """Split the matrix into shards of consecutive rows.

        Args:
            sections: The number of rows in each shard.

        Returns:
            A `Rows` for each shard, with row ids that count from the start of that shard.

        Raises:
            InputError: If `sections` are not whole numbers of 0 or more that sum to `height`.
        """
        check_sections(sections, self.height)
        parts = []
        for start, end in pairwise(accumulate(sections, initial=0)):
            inside = (start <= self.rows) & (self.rows < end)
            parts.append(Rows(self.rows[inside] - start, self.values[inside], end - start))
        return parts


def split(rows: Rows, sections: Sequence[int]) -> list[Rows]:
    """Split a row-sparse matrix into shards of consecutive rows, as `rows.split(sections)` does.

    Args:
        rows: The matrix to split.
        sections: The number of rows in each shard.

    Returns:
        A `Rows` for each shard, with row ids that count from the start of that shard.

    Raises:
        InputError: If `sections` are not whole numbers of 0 or more that sum to `rows.height`.
    """
    return rows.split(sections)


def merge(parts: Iterable[Rows], height: int | None = None, width: int | None = None) -> Rows:
    """Add up row-sparse matrices of the same shape.

    Args:
        parts: The matrices to add.
        height: The number of rows in each matrix. None takes it from the first part.
        width: The number of columns in each matrix. None takes it from the first part.

    Returns:
        The sum, with each row listed once and in ascending order.

    Raises:
        InputError: If a part has a different shape, or if there are no parts and `height` or
            `width` is missing.
    """
    parts = list(parts)
    if not parts:
        if height is None or width is None:
            raise InputError("There are no parts to merge, so pass height= and width=.")
        return Rows([], torch.empty(0, width), height)
    if height is None:
        height = parts[0].height
    row_shape = parts[0].values.shape[1:] if width is None else (width,)
    shape = height, *row_shape
    for index, part in enumerate(parts):
        found = part.height, *part.values.shape[1:]
        if found != shape:
            raise InputError(
                f"Part {index} is of a matrix of {found}, not {shape}. Merge parts of one matrix."
            )
    rows, places = torch.unique(torch.cat([part.rows for part in parts]), return_inverse=True)
    sums = parts[0].values.new_zeros(len(rows), *row_shape)
    for part, place in zip(parts, places.split([len(p.rows) for p in parts]), strict=True):
        add_rows_(sums, place, part.values.to(sums.dtype))
    return Rows(rows, sums, height)


def add_rows_(total: Tensor, rows: Tensor, values: Tensor, gain: float = 1) -> Tensor:
    """Do `total[rows] += gain * values` in place, summing repeated rows, and return `total`.

    A `gain` other than 1 may overwrite `values`.
    """
    if total.is_cpu:
        return total.index_add_(0, rows, values, alpha=gain)
    # On CUDA, `index_add_` uses atomics, so its order of summation is not deterministic.
    if gain != 1:
        values.mul_(gain)
    return total.index_put_((rows,), values, accumulate=True)


def checked_ids(ids: Tensor, height: int) -> Tensor:
    """Return `ids` as int64, after checking that each is a row of a table of `height` rows."""
    if not isinstance(height, Integral) or height < 0:
        raise InputError(f"The height must be a whole number of 0 or more, but got {height!r}.")
    if ids.numel():
        if ids.is_floating_point() or ids.dtype == torch.bool:
            raise InputError(f"Row ids must be whole numbers, but their type is {ids.dtype}.")
        for extreme in map(int, ids.aminmax()):
            if not 0 <= extreme < height:
                raise InputError(
                    f"The id {extreme} is outside a table of {height} rows. "
                    f"Use ids from 0 to {height - 1}, or a table with more rows."
                )
    return ids.long()


def check_sections(sections: Sequence[int], height: int) -> None:
    """Raise `InputError` unless `sections` are valid shard sizes that sum to `height`."""
    if not all(isinstance(size, Integral) and size >= 0 for size in sections):
        raise InputError(f"Sections must be whole numbers of 0 or more, but got {list(sections)}.")
    if sum(sections) != height:
        raise InputError(
            f"The sections {list(sections)} sum to {sum(sections)}, but the height is {height}. "
            "Make them sum to it."
        )
