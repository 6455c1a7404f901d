"""Adafactor (Shazeer and Stern, 2018): no momentum, and a second moment kept as two factors."""

import math

import torch
from torch import Tensor
from torch.linalg import vector_norm

from scrimp.checkpoint._saving import Saved
from scrimp.optim._kinds import factors
from scrimp.optim._rule import FlatParameters, Zeros

_DECAY = -0.8
_TINY = 1e-30


class Adafactor:
    """The same update as `torch.optim.Adafactor`, but not scaled by the size of the weight.

    As a result, `--lr` means the same as for AdamW. The state is small, so every rank keeps all
    of it. Whatever can be is done for all weights at once, and the host never waits for a result.
    """

    def __init__(self, dense: FlatParameters, zeros: Zeros) -> None:
        self._dense = dense
        self._counts = {name: (factors(shape),) for name, shape in dense.shapes.items()}
        self._state = dense.values.new_zeros(sum(count for (count,) in self._counts.values()))
        # The state has a factor for each dimension of each weight.
        shapes = list(dense.shapes.values())
        self._lengths = [length for shape in shapes for length in shape]
        self._repeats = torch.tensor(self._lengths, device=self._state.device)
        summed = [math.prod(shape) // length for shape in shapes for length in shape]
        self._summed = self._state.new_tensor(summed)  # squares in each entry of a factor
        self._root_sizes = self._state.new_tensor([math.prod(shape) ** 0.5 for shape in shapes])

    def apply(self, rate: float, decay: float, step: int) -> None:
        dense = self._dense
        dense.ranks.all_gather_(dense.grads, dense.shard_sizes)
        grads, scratch = self._by_weight(dense.grads), torch.empty_like(self._state)
        parts = iter(torch.split(scratch, self._lengths))
        weights = [(grad, [next(parts) for _ in grad.shape]) for grad in grads]
        for grad, (rows, *columns) in weights:
            if columns:
                vector_norm(grad, dim=1, out=rows)
                vector_norm(grad, dim=0, out=columns[0])
            else:
                rows.copy_(grad)
        self._state.lerp_(scratch.square_().div_(self._spread(self._summed)), step**_DECAY)

        # A matrix's second moment is the outer product of its factors over the mean of the first.
        scratch.copy_(self._state)
        means, index = torch.ones_like(self._summed), 0
        for grad, (rows, *columns) in weights:
            if columns:
                torch.mean(rows, 0, out=means[index])
            index += grad.dim()
        scratch.div_(self._spread(means.clamp_(min=_TINY))).clamp_(min=_TINY).rsqrt_()

        norms = torch.empty_like(self._root_sizes)
        for (grad, (rows, *columns)), norm in zip(weights, norms, strict=True):
            if columns:  # by rows, because one fp32 sum of millions loses several digits
                grad = vector_norm(grad.mul_(rows[:, None]).mul_(columns[0]), dim=1, out=rows)
            else:
                grad.mul_(rows)
            vector_norm(grad, out=norm)
        gains = norms.div_(self._root_sizes).clamp_(min=1).reciprocal_()
        values = self._by_weight(dense.values.mul_(1 - rate * decay))
        for value, grad, gain in zip(values, grads, gains, strict=True):
            value.addcmul_(grad, gain, value=-rate)

    def saved(self) -> list[Saved]:
        return [Saved(self._counts, self._state).under("factors")]

    def _by_weight(self, flat: Tensor) -> list[Tensor]:
        shapes = self._dense.shapes.values()
        parts = torch.split(flat, [math.prod(shape) for shape in shapes])
        return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]

    def _spread(self, by_factor: Tensor) -> Tensor:
        """Repeat one number for each factor over that factor's part of the state."""
        return by_factor.repeat_interleave(self._repeats, output_size=len(self._state))
