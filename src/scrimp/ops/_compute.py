"""Linear layers, forward and backward, that allocate nothing outside an arena."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from scrimp.memory._arena import Arena
from scrimp.ops._gemm import gemm
from scrimp.ops._geometry import UPCAST_ELEMENTS, Tiling, spans, weight_block
from scrimp.ops._quantising import rounded_activations
from scrimp.ops._weights import Weight
from scrimp.ops.compiled._fused import FusedKernels


@dataclass(frozen=True)
class Compute:
    """The arena, matmul dtype and tiling of one forward and backward pass."""

    arena: Arena
    dtype: torch.dtype  # the dtype of matmul operands
    tiling: Tiling
    kernels: FusedKernels | None = None
    int8: bool = False  # whether to round inputs as an int8 matmul does, though it runs in fp32

    def take(self, *shape: int) -> Tensor:
        """Take an uninitialised tensor of the operand dtype from the arena."""
        return self.arena.take(*shape, dtype=self.dtype)

    def mixable(self, x: Tensor) -> Tensor:
        """Return `x` in a dtype that an elementwise operation can combine with fp32.

        CUDA converts elements as it reads them. A CPU would allocate a copy outside the arena.
        """
        return x if x.is_cuda else self.arena.cast(x, torch.float32)

    def linear(
        self, x: Tensor, weight: Weight, out: Tensor | None = None, *, add: bool = False
    ) -> Tensor:
        """Return `x @ weight.T`, written or added to `out`."""
        count = x.shape[0]
        height = weight.operand.shape[0]
        if out is None:
            out = self.take(count, height)
        if self.int8:
            plain = replace(self, int8=False)
            for rows in spans(count, self.tiling.pad(max(1, UPCAST_ELEMENTS // x.shape[1]))):
                plain.linear(rounded_activations(x[rows]), weight, out[rows], add=add)
            return out
        for block in spans(height, self._block(height)):
            transposed = _rows(weight.operand, block).T
            columns = _columns(out, block)
            for rows, tiled in self._tiles(count):
                gemm(_rows(columns, rows), _rows(x, rows), transposed, add=add, tiled=tiled)
        return out

    def linear_backward(self, grad: Tensor, x: Tensor, weight: Weight) -> Tensor:
        """Add the weight's gradient to `weight.grad`, and return the gradient of `x`."""
        self.add_weight_grad(grad, x, weight)
        return self.input_grad(grad, weight)

    def input_grad(self, grad: Tensor, weight: Weight, add_to: Tensor | None = None) -> Tensor:
        """Return `grad @ weight`, added to `add_to` if that is given."""
        height, width = weight.operand.shape
        out = self.take(len(grad), width) if add_to is None else add_to
        # Even the first block accumulates, so that all blocks share one kernel.
        add = add_to is not None or self._block(height) < height
        if add and add_to is None:
            out.zero_()
        for block in spans(height, self._block(height)):
            operand = _rows(weight.operand, block)
            columns = _columns(grad, block)
            for rows, tiled in self._tiles(len(grad)):
                gemm(_rows(out, rows), _rows(columns, rows), operand, add=add, tiled=tiled)
        return out

    def add_weight_grad(self, grad: Tensor, x: Tensor, weight: Weight) -> None:
        """Add `grad.T @ x` to `weight.grad`, if the weight requires a gradient.

        Transient: with bf16 operands, one block of the gradient in bf16 and a slice of it in fp32.
        """
        if not weight.grad.numel():
            return
        height = weight.operand.shape[0]
        is_staged = weight.grad.dtype != self.dtype
        block_height = weight_block(height) if is_staged else self._block(height)
        for block in spans(height, block_height):
            total = _rows(weight.grad, block)
            columns = _columns(grad, block)
            with self.arena.frame():
                part = self.take(*total.shape) if is_staged else total
                # A GPU's one matmul can overwrite `part`. A CPU's tiles all add, to share a kernel.
                add = not is_staged or part.is_cpu or bool(self.tiling.tiles)
                if add and is_staged:
                    part.zero_()
                for rows, tiled in self._tiles(x.shape[0]):
                    gemm(part, _rows(columns, rows).T, _rows(x, rows), add=add, tiled=tiled)
                if is_staged:
                    self.add_upcast(total, part)

    def add_upcast(self, total: Tensor, part: Tensor) -> None:
        """Add `part` to `total` in slices, or a CPU would convert a whole copy for mixed dtypes."""
        if total.dtype == part.dtype or total.is_cuda:
            total += part
            return
        if self.kernels:
            total = total.view(-1, total.shape[-1])
            part = part.view(-1, total.shape[-1])
            self.kernels.add_dropped(total, part, None, total)
            return
        total = total.view(-1)
        part = part.view(-1)
        for span in spans(len(total), UPCAST_ELEMENTS):
            with self.arena.frame():
                total[span].add_(self.arena.cast(part[span], total.dtype))

    def _block(self, height: int) -> int:
        """Return the rows of a weight that one matmul reads. Only a CPU's buffers need a limit."""
        return weight_block(height) if self.arena.device.type == "cpu" else height

    def _tiles(self, count: int) -> Iterator[tuple[slice, bool]]:
        """Yield each span of `count` rows, and whether it is a whole tile."""
        for rows in self.tiling.split(count):
            yield rows, rows.stop - rows.start in self.tiling.tiles


# Most spans cover the whole matrix, and inside a recurrence even making a view costs time.
def _rows(matrix: Tensor, span: slice) -> Tensor:
    return matrix if span.stop - span.start == matrix.shape[0] else matrix[span]


def _columns(matrix: Tensor, span: slice) -> Tensor:
    return matrix if span.stop - span.start == matrix.shape[1] else matrix[:, span]
