"""SGD, Adagrad and Adam for the rows that have a gradient. Other rows are left unchanged."""

import math
from typing import Literal

import torch
from torch import Tensor

from scrimp.checkpoint._saving import Saved
from scrimp.memory._windows import WINDOW
from scrimp.sparse._shard import Shard
from scrimp.sparse._sums import scattered

Kind = Literal["sgd", "adagrad", "adam"]
STATE_NAMES = {"sgd": (), "adagrad": ("sum",), "adam": ("exp_avg", "exp_avg_sq")}


class RowRule:
    """The update of `torch.optim.SGD`, `Adagrad` or `SparseAdam`, for one shard.

    It works in chunks of rows, so its temporary memory is three tensors of `WINDOW` elements.
    """

    def __init__(self, shard: Shard, kind: Kind, betas: tuple[float, float], eps: float) -> None:
        self._shard = shard
        self._kind = kind
        self._betas = betas
        self._eps = eps
        self.state = {
            name: scattered(torch.empty_like(shard.weight)).zero_() for name in STATE_NAMES[kind]
        }

    def apply(self, rate: float, step: int) -> None:
        """Update the shard from its gradient, then clear the gradient. `step` counts from 1."""
        weight = self._shard.weight
        gradient = self._shard.gradient
        chunk = max(1, WINDOW // weight.shape[1])
        for start in range(0, len(gradient.rows), chunk):
            rows = gradient.rows[start : start + chunk]
            grad = gradient.values[start : start + chunk]
            state = [part.index_select(0, rows) for part in self.state.values()]
            size = rate * self._advance(grad, state, step)
            for part, new in zip(self.state.values(), state, strict=True):
                part.index_copy_(0, rows, new)
            if state:
                spread = state[-1].sqrt_().add_(self._eps)
                if self._kind == "adam":
                    grad = state[0]
                grad.div_(spread)
            weight.index_copy_(0, rows, weight.index_select(0, rows).sub_(grad, alpha=size))
        gradient.clear()

    def saved(self, table: str) -> list[Saved]:
        """Describe the optimizer state of the embedding named `table`, for a checkpoint."""
        return [self._shard.saved(table, part).under(name) for name, part in self.state.items()]

    def _advance(self, grad: Tensor, state: list[Tensor], step: int) -> float:
        """Update the rows' optimizer state in place, and return the bias correction."""
        if self._kind == "adam":
            first, second = self._betas
            state[0].lerp_(grad, 1 - first)
            state[1].mul_(second).addcmul_(grad, grad, value=1 - second)
            return math.sqrt(1 - second**step) / (1 - first**step)
        if self._kind == "adagrad":
            state[0].addcmul_(grad, grad)
        return 1.0
