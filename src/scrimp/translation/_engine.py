"""A model bound to a plan. Callers pass whole batches and never see how they are cut."""

import logging
from collections.abc import Callable
from typing import TypeVar

from scrimp.errors import ScrimpError
from scrimp.memory._devices import Device, is_out_of_memory
from scrimp.memory._sizes import format_size
from scrimp.memory._stack import Stack
from scrimp.memory._workspace import workspace
from scrimp.nn._compute import Compute
from scrimp.nn._dropout import KeyedDropout
from scrimp.plan._plan import Plan
from scrimp.text._corpus import Batch
from scrimp.text._vocabulary import Ids
from scrimp.translation._architectures import start_decoding
from scrimp.translation._model import Model
from scrimp.translation._search import beam_search

_log = logging.getLogger("scrimp")
_Result = TypeVar("_Result")


class Engine:
    def __init__(self, model: Model, plan: Plan, device: Device) -> None:
        self.model = model
        self.plan = plan
        self.device = device

    def replan(self, plan: Plan) -> None:
        """Work to another plan, giving back any workspace that it has no room for."""
        self.plan = plan
        scratch = workspace(self.device.torch)
        if scratch.nbytes > plan.workspace_bytes:
            scratch.release()

    def compute_gradients(
        self, batch: Batch, dropout_rate: float, dropout_key: tuple[int, ...], smoothing: float
    ) -> float:
        """Set the gradients to those of the batch's mean loss per token, and return that loss."""
        model, scale = self.model, 1 / batch.target_tokens

        def attempt(compute: Compute) -> float:
            dropout = None
            if dropout_rate:
                widest = 2 * model.spec.dim  # a bidirectional layer's output
                dropout = KeyedDropout(dropout_rate, widest, dropout_key, self.device.torch)
            model.weights.grads.zero_()
            losses = [
                model.add_gradients(batch[piece.span], compute, piece, dropout, smoothing, scale)
                for piece in self.plan.training_pieces(batch.lengths())
            ]
            return float(sum(losses)) * scale

        return self._run(attempt)

    def summed_loss(self, batch: Batch) -> float:
        def attempt(compute: Compute) -> float:
            pieces = self.plan.scoring_pieces(batch.lengths())
            return float(sum(self.model.score(batch[p.span], compute, p) for p in pieces))

        return self._run(attempt)

    def search(
        self, sources: list[Ids], limits: list[int], beam: int, end: int, banned: list[int]
    ) -> list[list[int]]:
        """A translation of each source, of at most its limit. Sort them by length for speed."""

        def attempt(compute: Compute) -> list[list[int]]:
            found = []
            for span in self.plan.search_spans((list(map(len, sources)), limits), beam):
                with compute.stack.frame():
                    decoder = start_decoding(
                        self.model, sources[span], beam, max(limits[span]), compute
                    )
                    found += beam_search(decoder, compute.stack, limits[span], beam, end, banned)
            return found

        return self._run(attempt)

    def _run(self, attempt: Callable[[Compute], _Result]) -> _Result:
        """Run in the workspace. If the system refuses memory all the same, again in less."""
        while True:
            try:
                return self._in_workspace(attempt)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            if (smaller := self.plan.shrunk()) is None:
                raise ScrimpError(
                    f"There is less free memory on {self.device.torch} than the smallest plan "
                    "needs. Stop whatever else is using it, then run the same command again."
                )
            _log.warning(
                "An allocation failed inside the budget; another program may have taken the "
                f"memory. Going on in smaller pieces ({format_size(smaller.workspace_bytes)})."
            )
            self.replan(smaller)

    def _in_workspace(self, attempt: Callable[[Compute], _Result]) -> _Result:
        with workspace(self.device.torch).borrow(self.plan.workspace_bytes) as scratch:
            return attempt(Compute(Stack(scratch), self.model.dtype, self.plan.tiling))
