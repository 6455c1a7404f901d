"""What `Optimizer` asks of each kind of update."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from scrimp.checkpoint._saving import Saved
from scrimp.distributed._group import Ranks
from scrimp.memory._windows import Array
from scrimp.optim._kinds import shard_sizes

Zeros = Callable[[int, torch.dtype], Array]  # makes room for state, in memory or streamed


@dataclass(frozen=True)
class FlatParameters:
    """The weights that every rank holds, end to end, and their gradients."""

    shapes: Mapping[str, tuple[int, ...]]
    values: Tensor
    grads: Tensor
    ranks: Ranks

    @property
    def shard_sizes(self) -> list[int]:
        return shard_sizes(len(self.values), self.ranks.size)

    def own(self, flat: Tensor) -> Tensor:
        return torch.split(flat, self.shard_sizes)[self.ranks.rank]


class Rule(Protocol):
    def apply(self, rate: float, decay: float, step: int) -> None:
        """Each rank has the gradient of its own section, and ends with all the new values."""

    def saved(self) -> list[Saved]: ...
