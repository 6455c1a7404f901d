"""scrimp's own Transformer, with its weights packed for the compiled search."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from scrimp.models.transformer._compiled_model import Sizes
from scrimp.models.transformer._compiled_search import CompiledSearch, scratch_bytes
from scrimp.models.transformer._footprint import TransformerFootprint
from scrimp.models.transformer._model import sinusoids
from scrimp.models.transformer._spec import SINUSOIDS
from scrimp.ops._geometry import Tiling
from scrimp.ops._matrix import Matrix
from scrimp.ops._quantising import Precision
from scrimp.ops.compiled._packed import PackedMatrix
from scrimp.planner._footprint import Shape
from scrimp.text._sources import Direction


@dataclass(frozen=True)
class CompiledFootprint(TransformerFootprint):
    """The memory of `CompiledTransformer`, which only searches."""

    precision: Precision = "fp32"

    @cached_property
    def largest_block(self) -> int:
        return 0  # no library packs a copy

    def weight_bytes(self) -> int:
        shapes = self.spec.shapes.values()
        matrices = sum(Matrix.nbytes(shape, self.precision) for shape in shapes if len(shape) == 2)
        vectors = sum(4 * shape[0] for shape in shapes if len(shape) == 1)
        positions = 4 * self.spec.positions * self.dim
        return matrices + vectors + positions

    def search_bytes(self, shape: Shape, tiling: Tiling, beam: int) -> int:
        return scratch_bytes(Sizes.of(self.spec.network), shape, beam)


class CompiledTransformer:
    """The weights of all directions, which `fill` reads into each buffer in the spec's order."""

    def __init__(
        self, footprint: CompiledFootprint, kernels: str, fill: Callable[[Tensor], object]
    ) -> None:
        self.spec = footprint.spec
        self._kernels = kernels
        self._searches: dict[Direction, CompiledSearch] = {}
        self._weights: dict[str, Tensor | PackedMatrix] = {}
        self._weights[SINUSOIDS] = sinusoids(self.spec.positions, self.spec.dim)

        def filled(*shape: int) -> Tensor:
            buffer = torch.empty(shape, dtype=torch.float32, device="cpu")
            fill(buffer)
            return buffer

        for name, shape in self.spec.shapes.items():
            if len(shape) == 1:
                self._weights[name] = filled(*shape)
                continue
            matrix = PackedMatrix(shape, footprint.precision, kernels)
            for block in matrix.blocks():
                matrix.write(block, filled(block.stop - block.start, shape[1]))
            self._weights[name] = matrix

    def toward(self, direction: Direction) -> CompiledSearch:
        if direction not in self._searches:
            network = self.spec.toward(direction).network
            self._searches[direction] = CompiledSearch(network, self._weights, self._kernels)
        return self._searches[direction]
