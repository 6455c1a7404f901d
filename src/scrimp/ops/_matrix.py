"""A weight matrix that is converted once, for the many products of a search."""

import torch
from torch import Tensor

from scrimp.memory._allocator import trim_heap
from scrimp.memory._sizes import round_up
from scrimp.ops._geometry import UPCAST_ELEMENTS, spans
from scrimp.ops._quantising import Precision, rounded_activations, weight_levels

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "int8": torch.int8}
_ROW_MULTIPLE = 64  # every build's panels divide this
_CUDA_ROWS = 8192  # at a time, which bounds the bf16 copy of the result
_ROW_BYTES = 8  # besides its values: its step, and the sum that `PackedMatrix` keeps


class Matrix:
    """A weight of (outputs, inputs) in `precision`, whose products are summed in fp32.

    This class runs on torch's operators. `PackedMatrix` gives the same results faster.
    """

    def __init__(
        self, shape: tuple[int, ...], precision: Precision, device: torch.device | str = "cpu"
    ) -> None:
        self.height, self.width = shape
        self.precision = precision
        padded = self._padded(shape, precision)
        self._values = torch.empty(padded, dtype=DTYPES[precision], device=device)
        self._steps = torch.zeros(len(self._values), dtype=torch.float32, device=device)

    @classmethod
    def nbytes(cls, shape: tuple[int, ...], precision: Precision) -> int:
        height, width = cls._padded(shape, precision)
        return height * (width * DTYPES[precision].itemsize + _ROW_BYTES)

    def __len__(self) -> int:
        return self.height

    def blocks(self) -> list[slice]:
        """Return the spans of rows in which the matrix is to be written."""
        rows = max(1, UPCAST_ELEMENTS // self.width)
        return list(spans(self.height, round_up(rows, _ROW_MULTIPLE)))

    def write(self, block: slice, rows: Tensor) -> None:
        """Convert and keep the fp32 rows of one of `blocks`."""
        if self.precision == "int8":
            rows, self._steps[block, None] = weight_levels(rows)
        self._keep(block, rows)
        trim_heap()  # glibc may never reuse the blocks' temporaries, which would add up

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        """Return `x @ weight.T` in fp32, in a contiguous `out` if that is given."""
        if out is None:
            out = x.new_empty(*x.shape[:-1], self.height)
        self._multiply(x.reshape(-1, self.width), out.view(-1, self.height))
        return out

    def _keep(self, block: slice, rows: Tensor) -> None:
        self._values[block, : self.width] = rows

    def _multiply(self, x: Tensor, out: Tensor) -> None:
        values = self._values[: self.height, : self.width]
        x = rounded_activations(x) if self.precision == "int8" else x.to(values.dtype)
        if values.is_cuda and self.precision == "bf16":  # its tensor cores round the result too
            for block in spans(self.height, _CUDA_ROWS):
                out[:, block] = x @ values[block].T
            return
        x = x.float()
        for block in self.blocks():
            torch.mm(x, values[block].float().T, out=out[:, block])
        if self.precision == "int8":
            out *= self._steps[: self.height]

    @staticmethod
    def _padded(shape: tuple[int, ...], precision: Precision) -> tuple[int, int]:
        per_word = 4 // DTYPES[precision].itemsize
        return round_up(shape[0], _ROW_MULTIPLE), round_up(shape[1], per_word)
