"""The precisions in which a search keeps its matrices, and their sizes. This imports no torch."""

from typing import Literal

from scrimp.memory._sizes import round_up
from scrimp.ops._geometry import UPCAST_ELEMENTS, spans

Precision = Literal["fp32", "bf16", "int8"]
ITEM_BYTES = {"fp32": 4, "bf16": 2, "int8": 1}
_ROW_MULTIPLE = 64  # every build's panels divide this
_ROW_BYTES = 8  # besides its values: its step, and the sum that `PackedMatrix` keeps


def padded_shape(shape: tuple[int, ...], precision: Precision) -> tuple[int, int]:
    """Return the shape in whole panels of rows, each of whole 32-bit words."""
    per_word = 4 // ITEM_BYTES[precision]
    return round_up(shape[0], _ROW_MULTIPLE), round_up(shape[1], per_word)


def matrix_bytes(shape: tuple[int, ...], precision: Precision) -> int:
    height, width = padded_shape(shape, precision)
    return height * (width * ITEM_BYTES[precision] + _ROW_BYTES)


def row_blocks(shape: tuple[int, ...]) -> list[slice]:
    """Return the spans of rows in which a matrix is converted."""
    height, width = shape
    rows = max(1, UPCAST_ELEMENTS // width)
    return list(spans(height, round_up(rows, _ROW_MULTIPLE)))
