"""A weight matrix in the order in which the compiled matmul reads it."""

import ctypes

import torch
from torch import Tensor

from scrimp.memory._sizes import round_up
from scrimp.ops._geometry import row_stride
from scrimp.ops._matrix import Matrix
from scrimp.ops._quantising import Precision
from scrimp.ops.compiled._library import address, library


class MatrixFields(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("height", "width", "per_word")),
        *((name, ctypes.c_void_p) for name in ("words", "scales", "sums", "bias")),
    )


class PackedMatrix(Matrix):
    """A `Matrix` whose rows are interleaved in panels, word by word."""

    def __init__(self, shape: tuple[int, ...], precision: Precision, kernels: str) -> None:
        super().__init__(shape, precision)
        self._library = library(kernels)
        self._sums = torch.zeros_like(self._steps)
        self._panel: int = self._library.panel_height()
        pointers = map(address, (self._values, self._steps, self._sums))
        self._fields = MatrixFields(*shape, 4 // self._values.element_size(), *pointers)

    def fields(self, bias: Tensor | None = None) -> MatrixFields:
        """Return what the kernels read. They point into this matrix, and into `bias`."""
        fields = MatrixFields.from_buffer_copy(self._fields)
        fields.bias = address(bias)
        return fields

    def _keep(self, block: slice, rows: Tensor) -> None:
        if self.precision == "int8":
            self._sums[block] = rows.sum(1) * self._steps[block]
        packed = self._values[block.start : round_up(block.stop, self._panel)]
        padded = torch.zeros_like(packed)
        padded[: len(rows), : self.width] = rows
        panels = padded.view(torch.int32).view(len(packed) // self._panel, self._panel, -1).mT
        packed.view(torch.int32).view(panels.shape).copy_(panels)

    def _multiply(self, x: Tensor, out: Tensor) -> None:
        assert x.dtype == out.dtype == torch.float32 and len(x) == len(out)
        depth = self._values.view(torch.int32).shape[1]
        converted = None  # room for `x` in the weights' precision
        if self.precision != "fp32":
            converted = x.new_empty(len(x), row_stride(depth))
        x = x.contiguous()
        pointers = map(address, (x, converted, out))
        self._library.linear(torch.get_num_threads(), ctypes.byref(self._fields), len(x), *pointers)
