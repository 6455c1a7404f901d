"""The compiled matmul, for layers that run among torch's."""

import ctypes

import torch
from torch import Tensor

from scrimp.ops._geometry import row_stride
from scrimp.ops._matrix import Matrix
from scrimp.ops._precision import ITEM_BYTES, Precision, padded_shape
from scrimp.ops.compiled._library import address, library
from scrimp.ops.compiled._packed import PackedMatrix


class CompiledMatrix(Matrix):
    def __init__(self, shape: tuple[int, ...], precision: Precision, kernels: str) -> None:
        super().__init__(shape, precision)
        self.packed = PackedMatrix(shape, precision, kernels)
        self._library = library(kernels)
        _, width = padded_shape(shape, precision)
        self._words = width * ITEM_BYTES[precision] // 4  # in a row

    def write(self, block: slice, rows: Tensor) -> None:
        self.packed.write(block, rows.contiguous().numpy())

    def _multiply(self, x: Tensor, out: Tensor) -> None:
        assert x.dtype == out.dtype == torch.float32 and len(x) == len(out)
        converted = None  # room for `x` in the weights' precision
        if self.precision != "fp32":
            converted = x.new_empty(len(x), row_stride(self._words))
        x = x.contiguous()
        fields = ctypes.byref(self.packed.fields())
        pointers = map(address, (x, converted, out))
        self._library.linear(torch.get_num_threads(), fields, len(x), *pointers)
