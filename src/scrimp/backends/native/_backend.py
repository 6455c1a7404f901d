"""A native model bound to a plan, which splits each batch to fit the workspace.

Each rank works on every Nth sentence. That evens out their loads, as batches are sorted by length.
"""

import logging
from collections.abc import Callable
from functools import cache
from typing import TypeVar

from numpy.typing import ArrayLike

from scrimp.backends.native._calibration import precision_name
from scrimp.checkpoint._saving import Saved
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
from scrimp.ops.compiled._fused import FusedKernels
from scrimp.planner._plan import Plan
from scrimp.planner._planner import Limits
from scrimp.runs._protocols import MemoryReport
from scrimp.search._beam_search import beam_search
from scrimp.search._settings import Scored, SearchSettings
from scrimp.text._sources import Direction
from scrimp.text._tokenizer import Ids, Tokenizer

_log = logging.getLogger("scrimp")
_Result = TypeVar("_Result")


class NativeBackend:
    """The `Backend` for scrimp's own architectures."""

    def __init__(
        self,
        model: Model,
        plan: Plan,
        tokenizer: Tokenizer,
        limits: Limits,
        device: Device,
        ranks: Ranks = ALONE,
        kernels: FusedKernels | None = None,
    ) -> None:
        self.model = model
        self.plan = plan
        self.tokenizer = tokenizer
        self.limits = limits
        self.device = device
        self.ranks = ranks
        self._kernels = kernels
        self._used_bytes = 0  # the most that was ever taken from the workspace
        self._toward = cache(model.toward)
        self._own = slice(ranks.rank, None, ranks.size)

    def weights(self) -> list[Saved]:
        return self.model.weights.saved()

    def memory(self) -> MemoryReport:
        plan = self.plan
        measured = self._measured_parts()
        parts = {name: [plan.parts.get(name, 0), size] for name, size in measured.items()}
        rest = plan.predicted_peak_bytes - sum(planned for planned, _ in parts.values())
        parts["the rest"] = [rest, max(0, self.device.peak_bytes() - sum(measured.values()))]
        return MemoryReport(
            plan.budget_bytes,
            plan.predicted_peak_bytes,
            parts,
            plan.footprint.parameters,
            precision_name(self.model.dtype),
            plan.offloads,
        )

    def _measured_parts(self) -> dict[str, int]:
        weights, gradients = self.model.weights.held_bytes()
        held = {"weights": weights, "gradients": gradients, "optimizer": 0}
        return {"runtime": self.plan.measured_runtime, **held, "workspace": self._used_bytes}

    def replan(self, plan: Plan) -> None:
        """Switch to `plan`, and free the workspace if it is larger than that plan allows."""
        self.plan = plan
        scratch = workspace(self.device.torch)
        if scratch.nbytes > plan.workspace_bytes:
            scratch.release()

    def loss(self, batch: Batch, direction: Direction) -> float:
        model = self._toward(direction)
        batch = batch[self._own]

        def attempt(compute: Compute) -> float:
            micro_batches = self.plan.split_for_scoring(batch.lengths())
            return float(sum(model.score(batch[p.span], compute, p) for p in micro_batches))

        return self.ranks.sum(self._run(attempt))[0]

    def search(
        self,
        sources: list[Ids],
        direction: Direction,
        limits: list[int],
        settings: SearchSettings,
        banned: ArrayLike,
    ) -> list[list[Scored]]:
        count = len(sources)
        sources = sources[self._own]
        limits = limits[self._own]
        model = self._toward(direction)
        beam = settings.beam
        end = self.tokenizer.end

        def attempt(compute: Compute) -> list[list[Scored]]:
            arena = compute.arena
            found = []
            for span in self.plan.split_for_search((list(map(len, sources)), limits), beam):
                with arena.frame():
                    decoder = start_decoding(model, sources[span], beam, max(limits[span]), compute)
                    found += beam_search(decoder, arena, limits[span], settings, [end], end, banned)
            return found

        shares = self.ranks.gather(self._run(attempt))
        size = self.ranks.size
        return [shares[index % size][index // size] for index in range(count)]

    def _compute(self, arena: Arena) -> Compute:
        return Compute(arena, self.model.dtype, self.plan.tiling, self._kernels)

    def _run(self, attempt: Callable[[Compute], _Result]) -> _Result:
        """Run `attempt` in the workspace. If an allocation fails, halve it and try again."""
        while True:
            repeatable = True
            scratch = None
            arena = None
            try:
                with workspace(self.device.torch).borrow(self.plan.workspace_bytes) as scratch:
                    # Rows that were sent to another rank cannot be taken back.
                    repeatable = self.ranks.size == 1 or not self.model.weights.shards
                    arena = Arena(scratch)
                    result = attempt(self._compute(arena))
                self._used_bytes = max(self._used_bytes, arena.peak_bytes)
                self.model.weights.serve()
                return result
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                del scratch, arena  # so that replanning can free the block
            smaller = self.plan.shrunk()
            if smaller is None or not repeatable:
                raise ScrimpError(
                    f"There is less free memory on {self.device.torch} than the plan "
                    "needs. Stop whatever else is using it, then run the same command again."
                )
            _log.warning(
                "An allocation failed inside the budget; another program may have taken the "
                "memory. Going on in smaller micro-batches "
                f"({format_size(smaller.workspace_bytes)})."
            )
            self.replan(smaller)
