"""The memory arithmetic that all architectures share."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from scrimp.models._spec import Spec
from scrimp.ops._geometry import UPCAST_ELEMENTS, weight_block


@dataclass(frozen=True)
class ModelFootprint:
    """The sizes of a model's weights, logits and gradient buffers."""

    spec: Spec
    operand_size: int  # bytes per element of a matmul operand: 4, or 2 in bf16
    kernel_threads: int = 0  # of the compiled kernels; 0 if torch's operators do their work

    @cached_property
    def parameters(self) -> int:
        return sum(map(math.prod, self.spec.shapes.values()))

    @property
    def vocab_size(self) -> int:
        return self.spec.vocab_size

    @property
    def dim(self) -> int:
        return self.spec.dim

    @cached_property
    def largest_block(self) -> int:
        return _largest_block(shape for shape in self.spec.shapes.values() if len(shape) == 2)

    def weight_bytes(self) -> int:
        copied = sum(math.prod(self.spec.shapes[name]) for name in self.spec.mixed_precision)
        return 4 * self.parameters + self.bf16_bytes(copied)

    def bf16_bytes(self, elements: int) -> int:
        """Return the bytes of a bf16 copy of `elements` values, or 0 if matmuls run in fp32."""
        return 0 if self.operand_size == 4 else self.operand_size * elements

    def logits_bytes(self, rows: int, padding_rows: int = 0) -> int:
        """Return the bytes of the logits as operands and in fp32. Padding rows are not upcast."""
        real = rows * self.vocab_size
        padding = self.operand_size * padding_rows * self.vocab_size
        return 4 * real + self.bf16_bytes(real) + padding

    def staging_bytes(self, matrices: Iterable[tuple[int, ...]]) -> int:
        """Return the bytes of a block of weight gradient in bf16, plus a slice of it in fp32."""
        block = _largest_block(matrices)
        narrow = self.bf16_bytes(block)
        if not narrow:  # in fp32, gradients are added in place
            return 0
        return narrow + 4 * min(block, UPCAST_ELEMENTS)


def _largest_block(matrices: Iterable[tuple[int, ...]]) -> int:
    """Return the most weight elements that one matmul reads."""
    return max(weight_block(height) * width for height, width in matrices)
