"""Adafactor (Shazeer and Stern, 2018): no momentum, and a second moment kept as two factors."""

import math

import torch
from torch import Tensor

from scrimp.checkpoint._saving import Saved
from scrimp.memory._windows import WINDOW, sum_of_squares
from scrimp.optim._kinds import factors
from scrimp.optim._rule import FlatParameters, Zeros

_DECAY = -0.8
_TINY = 1e-30


class Adafactor:
    """The same update as `torch.optim.Adafactor`, but not scaled by the size of the weight.

    As a result, `--lr` means the same as for AdamW. The state is small, so every rank keeps all
    of it.
    """

    def __init__(self, dense: FlatParameters, zeros: Zeros) -> None:
        self._dense = dense
        self._counts = {name: (factors(shape),) for name, shape in dense.shapes.items()}
        self._state = dense.values.new_zeros(sum(count for (count,) in self._counts.values()))

    def apply(self, rate: float, decay: float, step: int) -> None:
        dense, share = self._dense, step**_DECAY
        dense.ranks.all_gather_(dense.grads, dense.shard_sizes)
        shapes = dense.shapes.values()
        sizes = [math.prod(shape) for shape in shapes]
        values, grads = (torch.split(flat, sizes) for flat in (dense.values, dense.grads))
        states = torch.split(self._state, [count for (count,) in self._counts.values()])
        for shape, value, grad, state in zip(shapes, values, grads, states, strict=True):
            if len(shape) == 1:
                grad.mul_(state.lerp_(grad.square(), share).clamp(min=_TINY).rsqrt_())
            else:
                _divide_by_factors_(grad.view(shape), state, share)
            size = math.sqrt(sum_of_squares(grad) / len(grad))
            value.mul_(1 - rate * decay).sub_(grad, alpha=rate / max(1, size))

    def saved(self) -> list[Saved]:
        return [Saved(self._counts, self._state).under("factors")]


def _divide_by_factors_(grad: Tensor, state: Tensor, share: float) -> None:
    """Update the row and column mean squares in `state`, and normalise `grad` by them in place.

    `share` is the weight of the new gradient in the moving averages.
    """
    rows, columns = torch.split(state, list(grad.shape))
    height, sums = max(1, WINDOW // grad.shape[1]), torch.zeros_like(columns)
    for block, means in zip(torch.split(grad, height), torch.split(rows, height), strict=True):
        squares = block.square()
        means.lerp_(squares.mean(1), share)
        sums += squares.sum(0)
    columns.lerp_(sums / len(grad), share)
    relative = rows / rows.mean().clamp(min=_TINY)
    grad.mul_(relative.clamp_(min=_TINY).rsqrt_()[:, None]).mul_(columns.clamp(min=_TINY).rsqrt_())
