"""One update of a whole model, by one rank or several."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from scrimp.memory._windows import sum_of_squares
from scrimp.optim._adamw import BETAS, EPS, adamw_
from scrimp.ranks._group import Ranks
from scrimp.ranks._launch import even_sections
from scrimp.ranks._saving import Saved
from scrimp.sparse._rules import RowRule
from scrimp.sparse._shard import Shard


class Optimizer:
    """Equals summing the ranks' gradients, `clip_grad_norm_`, and `torch.optim.AdamW`.

    Each rank keeps the state of one section of the dense weights, updates that section and sends
    it to the others. Sharded tables get `torch.optim.SparseAdam`, which has no weight decay.
    """

    def __init__(
        self,
        dense: Saved,
        grads: Tensor,
        shards: Mapping[str, Shard],
        ranks: Ranks,
        *,
        weight_decay: float,
        clip_norm: float,
    ) -> None:
        self._dense, self._grads, self._shards, self._ranks = dense, grads, shards, ranks
        self._weight_decay, self._clip_norm = weight_decay, clip_norm
        self._sections = even_sections(len(grads), ranks.size)
        self._own_values, self._own_grads = (
            torch.split(flat, self._sections)[ranks.rank] for flat in (dense.local, grads)
        )
        self._moments = {n: torch.zeros_like(self._own_values) for n in ("exp_avg", "exp_avg_sq")}
        self._row_rules = {n: RowRule(shard, "adam", BETAS, EPS) for n, shard in shards.items()}
        self.steps = 0

    def step(self, rate: float) -> float:
        """Apply the gradients and return their norm. If that is not finite, nothing changes."""
        self._ranks.sum_to_owners_(self._grads, self._sections)
        own = [self._own_grads, *(shard.gradient.values for shard in self._shards.values())]
        norm = math.sqrt(self._ranks.sum(sum(map(sum_of_squares, own)))[0])
        if not math.isfinite(norm):
            return norm
        if 0 < self._clip_norm < norm:
            for grads in own:
                grads.mul_(self._clip_norm / norm)
        self.steps += 1
        mean, square = self._moments.values()
        adamw_(self._own_values, own[0], mean, square, rate, self._weight_decay, self.steps)
        for rule in self._row_rules.values():
            rule.apply(rate, self.steps)
        self._ranks.spread_from_owners_(self._dense.local, self._sections)
        return norm

    def saved(self) -> list[Saved]:
        dense = [
            Saved(self._dense.shapes, moment, self._sections).under(name)
            for name, moment in self._moments.items()
        ]
        return dense + [part for n, rule in self._row_rules.items() for part in rule.saved(n)]
