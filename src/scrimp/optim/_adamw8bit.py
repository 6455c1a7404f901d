"""AdamW with each moment in one byte, and a scale for each block (after Dettmers et al., 2022)."""

import torch
from torch import Tensor

from scrimp.checkpoint._saving import Saved
from scrimp.memory._windows import window_elements, windows
from scrimp.optim._adamw import adamw_
from scrimp.optim._kinds import BLOCK
from scrimp.optim._rule import FlatParameters, Zeros

_GOLDEN = 0.6180339887498949  # its multiples spread evenly between 0 and 1, for the dither


class _Moment:
    """One Adam moment, quantised to 8-bit codes with one scale for each block.

    A code stands for its block's scale times (code / top) ** 2 ** `roots`, with the code's sign,
    where top is the largest code. The power spends most codes on small values. Rounding is
    dithered over the updates. Otherwise a small value, which changes by less than one code in an
    update, would never decay.
    """

    def __init__(self, dense: FlatParameters, zeros: Zeros, dtype: torch.dtype, roots: int) -> None:
        self._blocks = [-(-count // BLOCK) for count in dense.shard_sizes]
        own = self._blocks[dense.ranks.rank]
        self.codes = zeros(own * BLOCK, dtype)
        self.scales = dense.values.new_zeros(own)
        self._roots = roots
        self._top = torch.iinfo(dtype).max
        # Unsigned codes stay above 0: a zero second moment with a non-zero first gives a huge step.
        self._bottom = 0 if dtype.is_signed else 1

    def decode(self, codes: Tensor, start: int) -> Tensor:
        """Return the fp32 values of `codes`, a window that begins at element `start`."""
        values = codes.view(-1, BLOCK).float().div_(self._top)
        for _ in range(self._roots):
            values.mul_(values.abs())
        return values.mul_(self._scales_of(codes, start)).view(-1)

    def encode_(self, values: Tensor, codes: Tensor, start: int, step: int) -> None:
        """Quantise `values` into `codes`, and update the scales of their blocks."""
        values = values.view(-1, BLOCK)
        scales = self._scales_of(codes, start)
        sizes = values.abs()
        torch.amax(sizes, 1, keepdim=True, out=scales)
        sizes.div_(scales.clamp(min=torch.finfo().tiny))
        for _ in range(self._roots):
            sizes.sqrt_()
        dither = step * _GOLDEN % 1
        sizes.mul_(self._top).add_(dither).floor_().clamp_(self._bottom, self._top)
        codes.copy_(sizes.copysign_(values).view(-1))

    def saved(self, name: str) -> list[Saved]:
        blocks = self._blocks
        return [
            Saved({f"{name}/codes": (sum(blocks), BLOCK)}, self.codes, [n * BLOCK for n in blocks]),
            Saved({f"{name}/scales": (sum(blocks),)}, self.scales, blocks),
        ]

    def _scales_of(self, codes: Tensor, start: int) -> Tensor:
        return self.scales[start // BLOCK : (start + len(codes)) // BLOCK, None]


class AdamW8bit:
    """AdamW that computes each update exactly from the quantised moments.

    An update needs three windows of temporary memory.
    """

    def __init__(self, dense: FlatParameters, zeros: Zeros) -> None:
        self._dense = dense
        self._mean = _Moment(dense, zeros, torch.int8, roots=2)
        self._square = _Moment(dense, zeros, torch.uint8, roots=3)

    def apply(self, rate: float, decay: float, step: int) -> None:
        dense = self._dense
        values = dense.own(dense.values)
        grads = dense.own(dense.grads)
        arrays = values, grads, self._mean.codes, self._square.codes
        parts = zip(*(windows(array, changing=True) for array in arrays), strict=True)
        for index, (value, grad, mean_codes, square_codes) in enumerate(parts):
            start = index * window_elements(values)
            mean = self._mean.decode(mean_codes, start)
            square = self._square.decode(square_codes, start)
            adamw_(value, grad, mean[: len(value)], square[: len(value)], rate, decay, step)
            self._mean.encode_(mean, mean_codes, start, step)
            self._square.encode_(square, square_codes, start, step)
            del mean, square  # free them before the next window is decoded
        dense.ranks.all_gather_(dense.values, dense.shard_sizes)

    def saved(self) -> list[Saved]:
        return self._mean.saved("exp_avg") + self._square.saved("exp_avg_sq")
