"""An exponential moving average (EMA) of the weights, stored like the optimizer's moments."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from scrimp.checkpoint._saving import Saved
from scrimp.memory._windows import windows
from scrimp.optim._rule import FlatParameters, Zeros
from scrimp.sparse._shard import Shard


class EMA:
    """An average over about the last `updates` updates, or the last ninth of the run if shorter.

    Each rank keeps the average of its own shard. It needs two windows of temporary memory.
    """

    def __init__(
        self, dense: FlatParameters, shards: Mapping[str, Shard], updates: int, zeros: Zeros
    ) -> None:
        self._dense = dense
        self._shards = shards
        self._updates = updates
        self._means = zeros(len(dense.own(dense.values)), torch.float32)
        self._row_means = {name: torch.zeros_like(shard.weight) for name, shard in shards.items()}
        for value, mean in self._windows():
            mean.copy_(value)

    def update(self, step: int) -> None:
        # The second term is 1 at the first update, so the random start is soon forgotten.
        share = max(1 / self._updates, 9 / (step + 8))
        for value, mean in self._windows():
            mean.lerp_(value, share)

    def swap(self) -> None:
        """Exchange the weights and their EMA in place, which avoids a third copy."""
        for value, mean in self._windows():
            held = value.clone()
            value.copy_(mean)
            mean.copy_(held)
        self._dense.ranks.all_gather_(self._dense.values, self._dense.shard_sizes)

    def saved(self) -> list[Saved]:
        dense = Saved(self._dense.shapes, self._means, self._dense.shard_sizes)
        sharded = (self._shards[name].saved(name, mean) for name, mean in self._row_means.items())
        return [part.under("average") for part in (dense, *sharded)]

    def _windows(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield matching windows of this rank's weights and of their EMA."""
        sharded = ((self._shards[name].weight, mean) for name, mean in self._row_means.items())
        for values, means in ((self._dense.own(self._dense.values), self._means), *sharded):
            yield from zip(windows(values), windows(means, changing=True), strict=True)
