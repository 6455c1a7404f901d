"""Reading a file of weights into the compiled kernels' layout, a block of rows at a time."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from scrimp.checkpoint._tensor_file import Entry, Layout, TensorReader
from scrimp.ops._precision import Precision, matrix_bytes, row_blocks
from scrimp.ops.compiled._packed import Floats, PackedMatrix

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Tensors:
    """What a file of weights holds, in its order."""

    shapes: Shapes
    matrices: frozenset[str]  # the rest are always in fp32
    is_int8: bool = False

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    @property
    def layout(self) -> Layout:
        """In int8, a matrix comes after the step of each of its rows."""
        layout: dict[str, Entry] = {}
        for name, shape in self.shapes.items():
            if self.is_int8 and name in self.matrices:
                layout[f"{name}.steps"] = "F32", shape[:1]
                layout[name] = "I8", shape
            else:
                layout[name] = "F32", shape
        return layout

    def nbytes(self, precision: Precision) -> int:
        """Return the memory that they take once they are read."""
        return sum(
            matrix_bytes(shape, precision) if name in self.matrices else 4 * math.prod(shape)
            for name, shape in self.shapes.items()
        )


def read_weights(
    path: Path, tensors: Tensors, precision: Precision, kernels: str, way_out: str
) -> dict[str, Floats | PackedMatrix]:
    """Read a file that has been checked for damage. `way_out` is for one with other tensors."""
    reader = TensorReader(path, tensors.layout, way_out, whole=True)

    def read(dtype: DTypeLike, *shape: int) -> NDArray[Any]:
        array = np.empty(shape, dtype)
        reader.fill(array.reshape(-1).view(np.uint8))
        return array

    def read_matrix(height: int, width: int) -> PackedMatrix:
        matrix = PackedMatrix((height, width), precision, kernels)
        steps = read(np.float32, height) if tensors.is_int8 else None
        for block in row_blocks(matrix.shape):
            rows = block.stop - block.start
            if steps is None:
                matrix.write(block, read(np.float32, rows, width))
            else:
                matrix.write_levels(block, read(np.int8, rows, width), steps[block])
        return matrix

    return {
        name: read_matrix(*shape) if name in tensors.matrices else read(np.float32, *shape)
        for name, shape in tensors.shapes.items()
    }
