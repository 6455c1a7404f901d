"""The training loop: update, validate, save and stop. Saving memory is left to the backend."""

import logging
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from statistics import fmean
from typing import Any

from scrimp.checkpoint._saving import load, save
from scrimp.errors import InputError
from scrimp.optim._schedule import Schedule
from scrimp.optim._skipping import report_skipped
from scrimp.translation.backends._protocols import Task, Trainable, Update
from scrimp.translation.config._resolve import ResolvedRun
from scrimp.translation.run._folder import FOREIGN_FILE, Progress, RunFolder
from scrimp.translation.training._data_loader import DataLoader
from scrimp.translation.training._validation import Stop, Validation

Event = dict[str, Any]

_log = logging.getLogger("scrimp")


class Loop:
    """The training loop of one run. Creating it loads the checkpoint if the run is resuming."""

    def __init__(
        self,
        run: ResolvedRun,
        backend: Trainable,
        loader: DataLoader,
        validation: Validation,
        folder: RunFolder,
        progress: Progress,
        on_event: Callable[[Event], None],
    ) -> None:
        config = run.config
        assert config.lr is not None
        self._config, self._loader, self._validation = config, loader, validation
        self._folder, self._progress, self._on_event = folder, progress, on_event
        self._backend, self._ranks = backend, backend.ranks
        self._budget = backend.memory().budget_bytes
        self.total = run.total_updates(loader.per_epoch)
        self._schedule = Schedule(config.lr, config.warmup, config.cooldown, self.total)
        self._clock_start = time.monotonic() - progress.seconds
        self._unsaved = False
        if progress.step:
            for scores in progress.start, progress.best:  # before format 5 they have no label
                self._label(scores)
            if progress.best and progress.best["step"] != progress.step:
                self._restore_model(progress.best["step"])
            load(folder.last_checkpoint or folder.path, backend.state(), self._ranks, FOREIGN_FILE)
            backend.after_load(progress.optimizer_steps)
            self._save()  # if the best was given up, a checkpoint says so before the model changes
            self._publish()  # in case the run was killed between saving checkpoint and model

    def run(self, stop: Stop) -> str | None:
        """Train until a limit is reached and return its name, or None if asked to stop."""
        config, progress = self._config, self._progress
        with self._loader.reading(progress.step + 1, self._backend) as updates:
            while True:
                validating = bool(self._validation) and progress.validated_step < progress.step
                scheduled = progress.step % config.valid_every == 0
                stopping, limit = self._agree(stop)
                if validating and (scheduled or limit) and not stopping:
                    with self._backend.ema_weights():
                        self._validate(stop, counts_for_patience=scheduled)
                    self._save()
                    stopping, limit = self._agree(stop)
                if limit and self._unsaved and not self._validation:
                    with self._backend.ema_weights():
                        progress.samples = self._validation.samples()
                if limit or stopping or progress.step % config.save_every == 0:
                    self._save()
                if limit or stopping:
                    return None if stopping else limit
                self._update(updates)

    def _agree(self, stop: Stop) -> tuple[bool, str | None]:
        """Return (stop requested, limit reached), agreed by ranks whose signals and clocks vary."""
        stopping, seconds = self._ranks.max(stop(), self._seconds())
        return bool(stopping), self._limit_reached(seconds)

    def _limit_reached(self, seconds: float) -> str | None:
        config, progress = self._config, self._progress
        if self.total is not None and progress.step >= self.total:
            return "steps" if self.total == config.steps else "epochs"
        if config.patience is not None and progress.validations_without_gain >= config.patience:
            return "patience"
        if config.minutes is not None and progress.step and seconds >= 60 * config.minutes:
            return "minutes"
        return None

    def _update(self, updates: Iterator[dict[str, Task]]) -> None:
        progress, started, step = self._progress, time.perf_counter(), self._progress.step + 1
        named, rate = next(updates), self._schedule.rate(step)
        tasks = list(named.values())  # none, while every objective has a weight of 0
        losses, norm = self._backend.update(tasks, step, rate) if tasks else Update([], 0.0)
        skipped = not math.isfinite(norm)
        progress.step = step
        progress.optimizer_steps += bool(tasks) and not skipped
        progress.skipped_in_a_row = progress.skipped_in_a_row + 1 if skipped else 0
        self._unsaved = True
        self._record(
            "update",
            loss=fmean(losses, [task.weight for task in tasks]) if tasks else 0.0,
            target_tokens=sum(task.batch.target_tokens for task in tasks),
            seconds=time.perf_counter() - started,
            epoch=(step - 1) // self._loader.per_epoch + 1,
            lr=rate,
            grad_norm=norm,
            skipped=skipped,
            losses=dict(zip(named, losses, strict=True)),
        )
        if skipped:
            report_skipped(
                f"The gradient of update {step}",
                step - progress.optimizer_steps,
                progress.skipped_in_a_row,
                "Start again in a new --out with a lower --lr or a longer --warmup.",
            )

    def _validate(self, stop: Stop, *, counts_for_patience: bool) -> None:
        progress, started = self._progress, time.perf_counter()
        if (scores := self._validation.run(stop)) is None:
            return
        self._label(scores)
        best = progress.best
        gain = best is None or (scores["bleu"], -scores["loss"]) > (best["bleu"], -best["loss"])
        if gain:
            progress.best = {"step": progress.step, **scores}
            progress.start = progress.start if progress.step else scores
            progress.validations_without_gain = 0
            progress.samples = self._validation.samples()
        elif counts_for_patience:  # a longer run would not have the final validation
            progress.validations_without_gain += 1
        progress.validated_step, self._unsaved = progress.step, True
        self._record("validation", **scores, best=gain, seconds=time.perf_counter() - started)

    def _label(self, scores: dict[str, Any] | None) -> None:
        """Mark scores that are too high, so that whatever shows them can say so."""
        if scores and self._loader.overlaps_validation:
            scores["on_seen_text"] = True

    def _save(self) -> None:
        if self._unsaved and not self._progress.step:  # the same command can start again
            self._publish()
        elif self._unsaved:
            self._progress.seconds = self._seconds()
            self._progress.memory_parts = self._backend.memory().parts
            self._progress.log_bytes = self._folder.sync_log() if self._ranks.is_rank_zero else 0
            path = self._folder.checkpoint(self._progress.step)
            save(path, self._backend.state(), {"progress": asdict(self._progress)}, self._ranks)
            if self._ranks.is_rank_zero:
                self._folder.drop_checkpoints_before(path)
            self._publish()
        self._unsaved = False

    def _publish(self) -> None:
        """Save these weights as the run's model, unless earlier ones validated better."""
        step, best = self._progress.step, self._progress.best
        if best is None or best["step"] == step:
            self._save_model(step)

    def _save_model(self, step: int) -> None:
        metadata: dict[str, Any] = {"step": step, "length_ratio": self._loader.length_ratio}
        metadata |= {"paragraphs": True} if self._loader.has_paragraphs else {}
        metadata["made_with"] = self._progress.made_with
        with self._backend.ema_weights():
            save(self._folder.model, self._backend.weights(), metadata, self._ranks)

    def _restore_model(self, best: int) -> None:
        """If the model of update `best` is lost, save it from a checkpoint or else give it up."""
        folder, progress, ranks = self._folder, self._progress, self._ranks
        if ranks.broadcast(ranks.is_rank_zero and folder.has_model_of(progress)):
            return
        left = ranks.broadcast(ranks.is_rank_zero and sorted(folder.whole_checkpoints()))
        lost = f"{folder.model}, the best weights, from update {best}, is missing or damaged"
        if best in left:
            load(folder.checkpoint(best), self._backend.state(), ranks, FOREIGN_FILE)
            self._save_model(best)
            outcome = "It is restored from that update's checkpoint."
        elif limit := self._agree(lambda: False)[1]:
            raise InputError(
                f"{lost}, and no checkpoint has them. What is left is in {folder.checkpoints}: "
                f"update {' and '.join(map(str, left))}. Restore the file from a backup, or raise "
                f"--{limit} to train on from there and keep the best of what follows."
            )
        else:
            progress.best, progress.validations_without_gain, self._unsaved = None, 0, True
            outcome = "No checkpoint has them, so the run keeps the best from here on."
        if ranks.is_rank_zero:
            _log.warning(f"{lost}. {outcome}")

    def _record(self, kind: str, **figures: object) -> None:
        """Add memory figures to an event, append it to the log and pass it to `on_event`."""
        device = self._backend.device
        device.follow_growth()
        peak, held = map(int, self._ranks.max(device.peak_bytes(), device.resident_bytes()))
        event = {"event": kind, "step": self._progress.step, **figures, "peak_bytes": peak}
        event |= {"held_bytes": held, "budget_bytes": self._budget}
        if self._ranks.is_rank_zero:
            self._folder.append_to_log(event)
        self._on_event(event)

    def _seconds(self) -> float:
        return time.monotonic() - self._clock_start


@contextmanager
def deferred_interrupts() -> Iterator[Stop]:
    """Yield a function that tells whether a signal came. A second Ctrl-C interrupts at once."""
    received: list[int] = []

    def note(number: int, _frame: object) -> None:
        if received and number == signal.SIGINT:
            raise KeyboardInterrupt
        received.append(number)

    in_main = threading.current_thread() is threading.main_thread()  # only it may set handlers
    numbers = (signal.SIGINT, signal.SIGTERM) if in_main else ()
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield lambda: bool(received)
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
