"""The optimizer step for a whole model, on one rank or several."""

import math
from collections.abc import Callable, Mapping

from torch import Tensor

from scrimp.checkpoint._saving import Saved
from scrimp.memory._windows import sum_of_squares
from scrimp.optim._adafactor import Adafactor
from scrimp.optim._adamw import BETAS, EPS, AdamW
from scrimp.optim._adamw8bit import AdamW8bit
from scrimp.optim._ema import EMA
from scrimp.optim._kinds import Kind
from scrimp.optim._rule import FlatParameters, Rule, Zeros
from scrimp.sparse._rules import RowRule
from scrimp.sparse._shard import Shard

_RULES: dict[Kind, Callable[[FlatParameters, Zeros], Rule]] = {
    "adamw": AdamW,
    "adamw8bit": AdamW8bit,
    "adafactor": Adafactor,
}


class Optimizer:
    """An optimizer that sums the ranks' gradients, clips them and takes one step of `kind`.

    Clipping matches `clip_grad_norm_`. Sharded embeddings always get the update of
    `torch.optim.SparseAdam`, which has no weight decay.
    """

    def __init__(
        self,
        dense: FlatParameters,
        shards: Mapping[str, Shard],
        kind: Kind,
        *,
        weight_decay: float,
        clip_norm: float,
        ema: int = 0,
        offloaded: Zeros | None = None,
    ) -> None:
        self._dense = dense
        self._shards = shards
        self._weight_decay = weight_decay
        self._clip_norm = clip_norm
        zeros = offloaded or (lambda count, dtype: dense.values.new_zeros(count, dtype=dtype))
        self._rule = _RULES[kind](dense, zeros)
        self._row_rules = {n: RowRule(shard, "adam", BETAS, EPS) for n, shard in shards.items()}
        self.ema = EMA(dense, shards, ema, zeros) if ema else None
        self.steps = 0

    def step(self, rate: float) -> float:
        """Apply the gradients and return their norm. Skip the update if the norm is not finite."""
        dense = self._dense
        dense.ranks.reduce_scatter_(dense.grads, dense.shard_sizes)
        own = [dense.own(dense.grads), *(shard.gradient.values for shard in self._shards.values())]
        own_squares = sum(map(sum_of_squares, own))
        norm = math.sqrt(dense.ranks.sum(own_squares)[0])
        if not math.isfinite(norm):
            return norm
        if 0 < self._clip_norm < norm:
            for grads in own:
                grads.mul_(self._clip_norm / norm)
        self.steps += 1
        self._rule.apply(rate, self._weight_decay, self.steps)
        for rule in self._row_rules.values():
            rule.apply(rate, self.steps)
        if self.ema:
            self.ema.update(self.steps)
        return norm

    def held_bytes(self) -> int:
        """Return the bytes of this rank's optimizer and EMA state that are not offloaded."""
        return sum(part.local.nbytes for part in self.saved() if isinstance(part.local, Tensor))

    def saved(self) -> list[Saved]:
        """Return the optimizer and EMA state that a checkpoint stores."""
        parts = self._rule.saved()
        for name, rule in self._row_rules.items():
            parts += rule.saved(name)
        if self.ema:
            parts += self.ema.saved()
        return parts
