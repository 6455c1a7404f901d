"""The training loop: update, validate, save and stop. Saving memory is left to the learner."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from statistics import fmean
from typing import Any, Generic, TypeVar

from scrimp.optim._schedule import Schedule
from scrimp.optim._skipping import report_skipped
from scrimp.runs._folder import RunFolder
from scrimp.runs._length import Length
from scrimp.runs._progress import Progress
from scrimp.runs._protocols import Learner, Stop, Task, Update, Weighted
from scrimp.runs._saving import Saver

Event = dict[str, Any]

_Batch = TypeVar("_Batch", bound=Weighted)


class Loop(Generic[_Batch]):
    """The training loop of one run. Creating it loads the checkpoint if the run is resuming."""

    def __init__(
        self,
        task: Task[_Batch],
        learner: Learner[_Batch],
        length: Length,
        schedule: Schedule,
        folder: RunFolder,
        progress: Progress,
        on_event: Callable[[Event], None],
    ) -> None:
        self._task = task
        self._learner = learner
        self._ranks = learner.ranks
        self._length = length
        self._schedule = schedule
        self._folder = folder
        self._progress = progress
        self._on_event = on_event
        self._saver = Saver(learner, folder, task.model_metadata())
        self._budget = learner.memory().budget_bytes
        self._clock_start = time.monotonic() - progress.seconds
        self._unsaved = False
        if progress.step:
            self._resume()

    def run(self, stop: Stop) -> str | None:
        """Train until a limit is reached and return its name, or None if asked to stop."""
        progress = self._progress
        can_validate = self._task.can_validate
        with self._task.batches(progress.step + 1) as updates:
            while True:
                is_unscored = can_validate and progress.validated_step < progress.step
                is_scheduled = progress.step % self._length.valid_every == 0
                stopping, limit = self._agree(stop)
                if is_unscored and (is_scheduled or limit) and not stopping:
                    with self._learner.ema_weights():
                        self._validate(stop, counts_for_patience=is_scheduled)
                    self._save()
                    stopping, limit = self._agree(stop)
                if limit and self._unsaved and not can_validate:
                    with self._learner.ema_weights():
                        progress.samples = self._task.samples()
                if limit or stopping or progress.step % self._length.save_every == 0:
                    self._save()
                if stopping:
                    return None
                if limit:
                    return limit
                self._update(updates)

    def _resume(self) -> None:
        progress = self._progress
        for scores in progress.start, progress.best:
            if scores:
                scores.update(self._task.caveats())  # which may not have been known when it began
        if progress.best and progress.best["step"] != progress.step:
            _, limit = self._agree(lambda: False)
            if not self._saver.recover_best(progress.best["step"], progress, limit):
                progress.best = None
                progress.validations_without_gain = 0
                self._unsaved = True
        self._saver.load_checkpoint(progress)
        self._save()  # if the best was given up, a checkpoint says so before the model changes
        self._saver.publish(progress)  # the run may have been killed between checkpoint and model

    def _agree(self, stop: Stop) -> tuple[bool, str | None]:
        """Return (stop requested, limit reached), agreed by ranks whose signals and clocks vary."""
        stopping, seconds = self._ranks.max(stop(), self._seconds())
        limit = self._length.limit_reached(self._progress, self._task.per_epoch, seconds)
        return bool(stopping), limit

    def _update(self, updates: Iterator[Mapping[str, _Batch]]) -> None:
        progress = self._progress
        started = time.perf_counter()
        step = progress.step + 1
        rate = self._schedule.rate(step)
        named = next(updates)
        batches = list(named.values())
        if batches:
            update = self._learner.update(batches, step, rate)
            loss = fmean(update.losses, [batch.weight for batch in batches])
        else:  # every objective has a weight of 0 for now
            update = Update([], 0.0)
            loss = 0.0

        skipped = not math.isfinite(update.gradient_norm)
        progress.step = step
        if batches and not skipped:
            progress.optimizer_steps += 1
        progress.skipped_in_a_row = progress.skipped_in_a_row + 1 if skipped else 0
        self._unsaved = True
        self._record(
            "update",
            loss=loss,
            target_tokens=sum(batch.target_tokens for batch in batches),
            seconds=time.perf_counter() - started,
            epoch=(step - 1) // self._task.per_epoch + 1,
            lr=rate,
            grad_norm=update.gradient_norm,
            skipped=skipped,
            losses=dict(zip(named, update.losses, strict=True)),
            written_bytes=update.written_bytes,
        )
        if skipped:
            report_skipped(
                f"The gradient of update {step}",
                step - progress.optimizer_steps,
                progress.skipped_in_a_row,
                "Start again in a new --out with a lower --lr or a longer --warmup.",
            )

    def _validate(self, stop: Stop, *, counts_for_patience: bool) -> None:
        progress = self._progress
        started = time.perf_counter()
        scores = self._task.validate(stop)
        if scores is None:
            return
        scores |= self._task.caveats()
        merit = self._task.merit
        is_best = progress.best is None or merit(scores) > merit(progress.best)
        if is_best:
            progress.best = {"step": progress.step, **scores}
            progress.validations_without_gain = 0
            progress.samples = self._task.samples()
            if not progress.step:
                progress.start = scores
        elif counts_for_patience:  # a longer run would not have the final validation
            progress.validations_without_gain += 1
        progress.validated_step = progress.step
        self._unsaved = True
        self._record("validation", **scores, best=is_best, seconds=time.perf_counter() - started)

    def _save(self) -> None:
        if not self._unsaved:
            return
        progress = self._progress
        if progress.step:  # before the first update, the same command can just start again
            progress.seconds = self._seconds()
            progress.memory_parts = self._learner.memory().parts
            progress.log_bytes = self._folder.sync_log() if self._ranks.is_rank_zero else 0
            self._saver.save_checkpoint(progress)
        self._saver.publish(progress)
        self._unsaved = False

    def _record(self, kind: str, **figures: object) -> None:
        """Add memory figures to an event, append it to the log and pass it to `on_event`."""
        device = self._learner.device
        device.follow_growth()
        peak, held = self._ranks.max(device.peak_bytes(), device.resident_bytes())
        event = {
            "event": kind,
            "step": self._progress.step,
            **figures,
            "peak_bytes": int(peak),
            "held_bytes": int(held),
            "budget_bytes": self._budget,
        }
        if self._ranks.is_rank_zero:
            self._folder.append_to_log(event)
        self._on_event(event)

    def _seconds(self) -> float:
        return time.monotonic() - self._clock_start
