"""The interface between `Optimizer` and each update rule."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from scrimp.checkpoint._saving import Saved
from scrimp.distributed._group import Ranks
from scrimp.memory._windows import Array
from scrimp.optim._kinds import shard_sizes

Zeros = Callable[[int, torch.dtype], Array]  # allocates zeroed state, in memory or offloaded


@dataclass(frozen=True)
class FlatParameters:
    """The dense weights, which every rank holds in one flat buffer, and their gradients."""

    shapes: Mapping[str, tuple[int, ...]]
    values: Tensor
    grads: Tensor
    ranks: Ranks

    @property
    def shard_sizes(self) -> list[int]:
        return shard_sizes(len(self.values), self.ranks.size)

    def own(self, flat: Tensor) -> Tensor:
        """Return this rank's ZeRO-1 shard of `flat`."""
        return torch.split(flat, self.shard_sizes)[self.ranks.rank]


class Rule(Protocol):
    """An update rule for the dense weights, together with its state."""

    def apply(self, rate: float, decay: float, step: int) -> None:
        """Update the weights.

        Each rank starts with the summed gradient of its own shard, and ends with all new weights.
        """

    def saved(self) -> list[Saved]: ...
