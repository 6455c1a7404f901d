"""A model bound to a plan. Callers pass whole batches and never see how they are cut.

Every rank passes the same batch and gets the same answer. Each works on every Nth sentence, which
evens out their loads, as batches are sorted by length.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TypeVar

from numpy.typing import ArrayLike

from scrimp.data._corpus import Batch
from scrimp.distributed._group import ALONE, Ranks
from scrimp.errors import ScrimpError
from scrimp.memory._arena import Arena
from scrimp.memory._devices import Device, is_out_of_memory
from scrimp.memory._sizes import format_size
from scrimp.memory._workspace import workspace
from scrimp.models._architectures import start_decoding
from scrimp.models._model import Model
from scrimp.ops._compute import Compute
from scrimp.ops._dropout import KeyedDropout
from scrimp.planner._plan import Plan
from scrimp.search._beam_search import Scored, beam_search
from scrimp.search._settings import SearchSettings
from scrimp.text._sources import Direction
from scrimp.text._vocabulary import Ids

_log = logging.getLogger("scrimp")
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Task:
    """One objective's part of an update."""

    batch: Batch
    direction: Direction
    weight: float


class Engine:
    def __init__(self, model: Model, plan: Plan, device: Device, ranks: Ranks = ALONE) -> None:
        self.model = model
        self.plan = plan
        self.device = device
        self.ranks = ranks
        self.used_bytes = 0  # of the workspace, at most
        self._toward = cache(model.toward)
        self._own = slice(ranks.rank, None, ranks.size)

    def replan(self, plan: Plan) -> None:
        """Work to another plan, giving back any workspace that it has no room for."""
        self.plan = plan
        scratch = workspace(self.device.torch)
        if scratch.nbytes > plan.workspace_bytes:
            scratch.release()

    def compute_gradients(
        self, tasks: Sequence[Task], rate: float, dropout_key: tuple[int, ...], smoothing: float
    ) -> list[float]:
        """Return each task's mean loss per token, and set the gradients to their weighted sum's.

        Each rank is left with its own part of the dense gradients.
        """

        def mean_loss(task: Task, compute: Compute, dropout: KeyedDropout | None) -> float:
            model, batch = self._toward(task.direction), task.batch[self._own]
            scale = task.weight / task.batch.target_tokens
            losses = [
                model.add_gradients(
                    batch[micro_batch.span], compute, micro_batch, dropout, smoothing, scale
                )
                for micro_batch in self.plan.split_for_training(batch.lengths())
            ]
            return float(sum(losses)) / task.batch.target_tokens

        def attempt(compute: Compute) -> list[float]:
            widest = 2 * self.model.spec.dim  # a bidirectional layer's output
            dropout = KeyedDropout(rate, widest, dropout_key, self.device.torch) if rate else None
            self.model.weights.zero_gradients()
            return [mean_loss(task, compute, dropout) for task in tasks]

        return self.ranks.sum(*self._run(attempt))

    def summed_loss(self, batch: Batch, direction: Direction) -> float:
        model, batch = self._toward(direction), batch[self._own]

        def attempt(compute: Compute) -> float:
            micro_batches = self.plan.split_for_scoring(batch.lengths())
            return float(sum(model.score(batch[p.span], compute, p) for p in micro_batches))

        return self.ranks.sum(self._run(attempt))[0]

    def search(
        self,
        sources: list[Ids],
        direction: Direction,
        limits: list[int],
        search: SearchSettings,
        end: int,
        banned: ArrayLike,
    ) -> list[list[Scored]]:
        """Translations of each source, of at most its limit. Sort them by length for speed."""
        count, sources, limits = len(sources), sources[self._own], limits[self._own]
        model, beam = self._toward(direction), search.beam

        def attempt(compute: Compute) -> list[list[Scored]]:
            found = []
            for span in self.plan.split_for_search((list(map(len, sources)), limits), beam):
                with compute.arena.frame():
                    decoder = start_decoding(model, sources[span], beam, max(limits[span]), compute)
                    found += beam_search(decoder, compute.arena, limits[span], search, end, banned)
            return found

        shares, size = self.ranks.gather(self._run(attempt)), self.ranks.size
        return [shares[index % size][index // size] for index in range(count)]

    def _run(self, attempt: Callable[[Compute], _Result]) -> _Result:
        """Run in the workspace. If the system refuses memory all the same, again in less."""
        while True:
            repeatable, scratch, arena = True, None, None
            try:
                with workspace(self.device.torch).borrow(self.plan.workspace_bytes) as scratch:
                    # Rows that were sent to another rank cannot be taken back.
                    repeatable = self.ranks.size == 1 or not self.model.weights.shards
                    arena = Arena(scratch)
                    result = attempt(Compute(arena, self.model.dtype, self.plan.tiling))
                self.used_bytes = max(self.used_bytes, arena.peak_bytes)
                self.model.weights.serve()
                return result
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                del scratch, arena  # so that replanning can free the block
            if not repeatable or (smaller := self.plan.shrunk()) is None:
                raise ScrimpError(
                    f"There is less free memory on {self.device.torch} than the plan "
                    "needs. Stop whatever else is using it, then run the same command again."
                )
            _log.warning(
                "An allocation failed inside the budget; another program may have taken the "
                f"memory. Going on in smaller pieces ({format_size(smaller.workspace_bytes)})."
            )
            self.replan(smaller)
