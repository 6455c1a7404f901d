"""A weight matrix that is converted once, for the many products of a search."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from scrimp.memory._allocator import trim_heap
from scrimp.ops._geometry import spans
from scrimp.ops._precision import Precision, row_blocks
from scrimp.ops._quantising import rounded_activations, weight_levels

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "int8": torch.int8}
_CUDA_ROWS = 8192  # at a time, which bounds the bf16 copy of the result


class Matrix(ABC):
    """A weight of (outputs, inputs) in `precision`, whose products are summed in fp32."""

    def __init__(self, shape: tuple[int, ...], precision: Precision) -> None:
        self.height, self.width = shape
        self.precision = precision

    def __len__(self) -> int:
        return self.height

    def blocks(self) -> list[slice]:
        """Return the spans of rows in which the matrix is to be written."""
        return row_blocks((self.height, self.width))

    @abstractmethod
    def write(self, block: slice, rows: Tensor) -> None:
        """Convert and keep the fp32 rows of one of `blocks`."""

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        """Return `x @ weight.T` in fp32, in a contiguous `out` if that is given."""
        if out is None:
            out = x.new_empty(*x.shape[:-1], self.height)
        self._multiply(x.reshape(-1, self.width), out.view(-1, self.height))
        return out

    @abstractmethod
    def _multiply(self, x: Tensor, out: Tensor) -> None: ...


class TorchMatrix(Matrix):
    """It runs on torch's operators. `CompiledMatrix` gives the same results faster."""

    def __init__(
        self, shape: tuple[int, ...], precision: Precision, device: torch.device | str = "cpu"
    ) -> None:
        super().__init__(shape, precision)
        self._values = torch.empty(shape, dtype=_DTYPES[precision], device=device)
        self._steps = torch.zeros(self.height, dtype=torch.float32, device=device)

    def write(self, block: slice, rows: Tensor) -> None:
        if self.precision == "int8":
            rows, self._steps[block, None] = weight_levels(rows)
        self._values[block] = rows
        trim_heap()  # glibc may never reuse the blocks' temporaries, which would add up

    def _multiply(self, x: Tensor, out: Tensor) -> None:
        values = self._values
        x = rounded_activations(x) if self.precision == "int8" else x.to(values.dtype)
        if values.is_cuda and self.precision == "bf16":  # its tensor cores round the result too
            for block in spans(self.height, _CUDA_ROWS):
                out[:, block] = x @ values[block].T
            return
        x = x.float()
        for block in self.blocks():
            torch.mm(x, values[block].float().T, out=out[:, block])
        if self.precision == "int8":
            out *= self._steps
