"""Adafactor (Shazeer and Stern, 2018): no momentum, and a second moment kept as two factors."""

import math

import torch
from torch import Tensor
from torch.linalg import vector_norm

from scrimp.checkpoint._saving import Saved
from scrimp.optim._kinds import factors
from scrimp.optim._rule import FlatParameters, Zeros

_DECAY = -0.8  # the newest gradient's share of the second moment is step ** _DECAY, as in the paper
_TINY = 1e-30  # keeps a gradient of zeros from a division by zero

# A weight's gradient, and scratch space for a factor of each of its dimensions.
_Factored = tuple[Tensor, list[Tensor]]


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
        grads = self._by_weight(dense.grads)
        scratch = torch.empty_like(self._state)
        parts = iter(torch.split(scratch, self._lengths))
        weights = [(grad, [next(parts) for _ in grad.shape]) for grad in grads]

        self._update_state(weights, scratch, step)
        self._inverse_roots_into(weights, scratch)
        norms = self._scale_gradients(weights)
        # The paper's update clipping: no update has a root mean square above 1.
        gains = norms.div_(self._root_sizes).clamp_(min=1).reciprocal_()
        values = self._by_weight(dense.values.mul_(1 - rate * decay))
        for value, grad, gain in zip(values, grads, gains, strict=True):
            value.addcmul_(grad, gain, value=-rate)

    def saved(self) -> list[Saved]:
        return [Saved(self._counts, self._state).under("factors")]

    def _update_state(self, weights: list[_Factored], scratch: Tensor, step: int) -> None:
        """Move each factor toward the mean squares of its gradient's rows or columns."""
        for grad, (rows, *columns) in weights:
            if columns:
                vector_norm(grad, dim=1, out=rows)
                vector_norm(grad, dim=0, out=columns[0])
            else:
                rows.copy_(grad)
        mean_squares = scratch.square_().div_(self._spread(self._summed))
        self._state.lerp_(mean_squares, step**_DECAY)

    def _inverse_roots_into(self, weights: list[_Factored], scratch: Tensor) -> None:
        """Fill `scratch` with the factors of one over the root of the second moment."""
        # A matrix's second moment is the outer product of its factors over the mean of the first.
        scratch.copy_(self._state)
        means = torch.ones_like(self._summed)
        index = 0
        for grad, (rows, *columns) in weights:
            if columns:
                torch.mean(rows, 0, out=means[index])
            index += grad.dim()
        scratch.div_(self._spread(means.clamp_(min=_TINY)))
        scratch.clamp_(min=_TINY).rsqrt_()

    def _scale_gradients(self, weights: list[_Factored]) -> Tensor:
        """Multiply each gradient by its factors in place, and return the norm of each result."""
        norms = torch.empty_like(self._root_sizes)
        for (grad, (rows, *columns)), norm in zip(weights, norms, strict=True):
            if columns:
                grad.mul_(rows[:, None]).mul_(columns[0])
                # By rows first, because one fp32 sum of millions loses several digits.
                vector_norm(grad, dim=1, out=rows)
                vector_norm(rows, out=norm)
            else:
                vector_norm(grad.mul_(rows), out=norm)
        return norms

    def _by_weight(self, flat: Tensor) -> list[Tensor]:
        shapes = self._dense.shapes.values()
        parts = torch.split(flat, [math.prod(shape) for shape in shapes])
        return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]

    def _spread(self, by_factor: Tensor) -> Tensor:
        """Repeat one number for each factor over that factor's part of the state."""
        return by_factor.repeat_interleave(self._repeats, output_size=len(self._state))
