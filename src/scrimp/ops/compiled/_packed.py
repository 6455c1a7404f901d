"""A weight matrix in the order in which the compiled matmul reads it. This imports no torch."""

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scrimp.ops._precision import ITEM_BYTES, Precision, padded_shape
from scrimp.ops.compiled._library import library

Floats = NDArray[np.float32]
CACHE_LINE = 64  # bytes


class MatrixFields(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("height", "width", "per_word")),
        *((name, ctypes.c_void_p) for name in ("words", "scales", "sums", "bias")),
    )


class PackedMatrix:
    """A weight of (outputs, inputs), whose rows are interleaved in panels, word by word."""

    def __init__(self, shape: tuple[int, ...], precision: Precision, kernels: str) -> None:
        self.height, self.width = shape
        self.precision = precision
        self._library = library(kernels)
        height, width = padded_shape(shape, precision)
        self._words = aligned_zeros(height * width * ITEM_BYTES[precision])
        self._steps = np.zeros(height, np.float32)
        self._sums = np.zeros(height, np.float32)
        pointers = pointer(self._words), pointer(self._steps), pointer(self._sums)
        self._fields = MatrixFields(*shape, 4 // ITEM_BYTES[precision], *pointers)

    def __len__(self) -> int:
        return self.height

    @property
    def shape(self) -> tuple[int, int]:
        return self.height, self.width

    def fields(self, bias: Floats | None = None) -> MatrixFields:
        """Return what the kernels read. They point into this matrix, and into `bias`."""
        fields = MatrixFields.from_buffer_copy(self._fields)
        fields.bias = pointer(bias)
        return fields

    def write(self, block: slice, rows: Floats) -> None:
        """Convert and keep a span of rows."""
        assert rows.dtype == np.float32
        self._library.pack_rows(*self._place(block, rows), pointer(rows))

    def write_levels(self, block: slice, levels: NDArray[np.int8], steps: Floats) -> None:
        """Keep a span of rows that `weight_levels` has rounded."""
        assert self.precision == "int8" and levels.dtype == np.int8
        assert steps.dtype == np.float32 and steps.shape == (len(levels),)
        self._library.pack_levels(*self._place(block, levels), pointer(levels), pointer(steps))

    def _place(self, block: slice, rows: NDArray[Any]) -> tuple[Any, int, int]:
        assert 0 <= block.start <= block.stop <= self.height
        assert rows.shape == (block.stop - block.start, self.width)
        return ctypes.byref(self._fields), block.start, len(rows)


def aligned_zeros(nbytes: int) -> NDArray[np.uint8]:
    """Return bytes that start on a cache line. Large ones take no memory until they are written."""
    whole = np.zeros(nbytes + CACHE_LINE, np.uint8)
    start = -whole.ctypes.data % CACHE_LINE
    return whole[start : start + nbytes]


def pointer(array: NDArray[Any] | None) -> int | None:
    """Return the address of an array's elements, which a kernel takes to have no gaps."""
    if array is None:
        return None
    assert array.flags.c_contiguous
    return int(array.ctypes.data)
