"""Small experiments on real values, which leave no mark on the model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from torch import Tensor

from scrimp.memory._sizes import MIB
from scrimp.train_step._losses import Result
from scrimp.train_step._passes import Pass, Passes
from scrimp.train_step._rows import RowBatch
from scrimp.train_step.offloading._gradients import Sketches
from scrimp.train_step.probing._probe import OutOfRoom, Probe

_LEAST_ROOM = 16 * MIB  # allowed even over budget, so that the reported minimum is accurate


class Trial:
    """Passes whose gradients are only looked at. Streamed ones are sketched, and not written."""

    def __init__(self, passes: Passes) -> None:
        self._passes = passes
        self._sketches: Sketches | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        """Run the block and then undo it. Raise `OutOfRoom` if it would not fit."""
        passes = self._passes
        budget = passes.budget
        passes.device.release_cached()
        room = max(_LEAST_ROOM, budget.room_for_tensors())
        if budget.offloader:
            self._sketches = Sketches(budget.offloader.store)
        try:
            with Probe(room, budget.ceiling, passes.device, passes.shapes, strict=True).watch():
                yield
        finally:
            self._sketches = None
            for weight in passes.trained_weights():
                weight.grad = None
            passes.rollback.undo()

    def execute(self, how: Pass) -> Result:
        if how.streaming:
            how = how._replace(streaming=how.streaming._replace(sketches=self._sketches))
        return self._passes.execute(how._replace(is_trial=True))

    def gradient(self, weight: Tensor) -> Tensor | None:
        """Return the weight's gradient, or the sketch that stands in for it."""
        if self._sketches and weight in self._sketches.of:
            return self._sketches.of[weight]
        return weight.grad


def on_two_rows(passes: Passes, batch: RowBatch, experiment: Callable[[Any], None]) -> None:
    """Call `experiment` on a batch's first and last rows if that fits, and undo its effects."""
    rows = batch.rows([0, batch.count - 1])
    guard = passes.snapshot.guard
    reaching_weights = passes.reaching_weights()
    with suppress(OutOfRoom), Trial(passes).running(), guard, reaching_weights:
        experiment(passes.on_device(rows))
    guard.finish_pass()
