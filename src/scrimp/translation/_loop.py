"""The training loop: update, validate, save, stop. It knows no memory technique."""

import logging
import math
import time
from collections.abc import Callable
from typing import Any

from torch import Tensor

from scrimp.errors import ScrimpError
from scrimp.optim._adamw import AdamW
from scrimp.optim._schedule import Schedule
from scrimp.text._batches import Batches
from scrimp.translation._config import TrainConfig, parallel_text, total_updates
from scrimp.translation._lines import LineTranslator
from scrimp.translation._run_folder import Progress, RunFolder
from scrimp.translation._signals import StopRequest
from scrimp.translation._tensor_file import read_tensors, write_tensors
from scrimp.translation._validation import validate

Event = dict[str, Any]

_log = logging.getLogger("scrimp")
_MOST_SKIPPED_IN_A_ROW = 5


class Loop:
    def __init__(
        self,
        config: TrainConfig,
        translator: LineTranslator,
        batches: Batches,
        folder: RunFolder,
        progress: Progress,
        on_event: Callable[[Event], None],
    ) -> None:
        assert config.lr is not None
        self._config, self._batches = config, batches
        self._translator, self._engine = translator, translator.engine
        self._folder, self._progress, self._on_event = folder, progress, on_event
        self._weights = weights = self._engine.model.weights
        self._optimizer = AdamW(
            weights.values,
            weights.grads,
            weight_decay=config.weight_decay,
            clip_norm=config.clip_norm,
        )
        self.total = total_updates(config, batches.per_epoch)
        self._schedule = Schedule(config.lr, config.warmup, config.cooldown, self.total)
        self._clock_start = time.monotonic() - progress.seconds
        self._unsaved = False
        if folder.last_checkpoint is None:
            self._engine.model.initialise(config.seed)
        else:
            read_tensors(folder.last_checkpoint, self._state())
            weights.refresh_operands()
            self._optimizer.steps = progress.optimizer_steps
            self._publish()  # in case the kill came between the checkpoint and the model

    def run(self, stop: StopRequest) -> str | None:
        """Train until a limit is reached and return its name, or None if asked to stop."""
        config, progress = self._config, self._progress
        while True:
            validating = bool(config.valid) and progress.validated_step < progress.step
            scheduled = progress.step % config.valid_every == 0
            limit = self._limit_reached()
            if validating and (scheduled or limit) and not stop():
                self._validate(stop, counts_for_patience=scheduled)
                self._save()
                limit = self._limit_reached()
            if limit or stop() or progress.step % config.save_every == 0:
                self._save()
            if stop():
                return None
            if limit:
                return limit
            self._update()

    def _limit_reached(self) -> str | None:
        config, progress = self._config, self._progress
        if self.total is not None and progress.step >= self.total:
            return "steps" if self.total == config.steps else "epochs"
        if config.patience is not None and progress.validations_without_gain >= config.patience:
            return "patience"
        if config.minutes is not None and progress.step and self._seconds() >= 60 * config.minutes:
            return "minutes"
        return None

    def _update(self) -> None:
        config, progress = self._config, self._progress
        started, step = time.perf_counter(), progress.step + 1
        batch, rate = self._batches.for_update(step), self._schedule.rate(step)
        loss = self._engine.compute_gradients(
            batch, config.dropout, (config.seed, step), config.label_smoothing
        )
        norm = self._optimizer.step(rate)
        self._weights.refresh_operands()
        skipped = not math.isfinite(norm)
        progress.step, progress.optimizer_steps = step, self._optimizer.steps
        progress.skipped_in_a_row = progress.skipped_in_a_row + 1 if skipped else 0
        self._unsaved = True
        self._record(
            "update",
            loss=loss,
            target_tokens=batch.target_tokens,
            seconds=time.perf_counter() - started,
            epoch=(step - 1) // self._batches.per_epoch + 1,
            lr=rate,
            grad_norm=norm,
            skipped=skipped,
        )
        if skipped:
            _log.warning(
                f"The gradient of update {step} is not finite, so the weights stay as they were "
                f"({step - progress.optimizer_steps} skipped so far)."
            )
        if progress.skipped_in_a_row >= _MOST_SKIPPED_IN_A_ROW:
            raise ScrimpError(
                f"{progress.skipped_in_a_row} gradients in a row were not finite, so training has "
                "diverged. Start again in a new --out with a lower --lr or a longer --warmup."
            )

    def _validate(self, stop: StopRequest, *, counts_for_patience: bool) -> None:
        progress, started = self._progress, time.perf_counter()
        language = parallel_text(self._config, "train").direction()[1]
        scores = validate(parallel_text(self._config, "valid"), self._translator, language, stop)
        if scores is None:
            return
        best = progress.best
        gain = best is None or (scores["bleu"], -scores["loss"]) > (best["bleu"], -best["loss"])
        if gain:
            progress.best = {"step": progress.step, **scores}
            progress.validations_without_gain = 0
        elif counts_for_patience:  # the one at the end would not happen in a longer run
            progress.validations_without_gain += 1
        progress.validated_step, self._unsaved = progress.step, True
        self._record("validation", **scores, best=gain, seconds=time.perf_counter() - started)

    def _save(self) -> None:
        if self._unsaved:
            self._progress.seconds = self._seconds()
            self._folder.save_checkpoint(self._state(), self._progress)
            self._publish()
            self._unsaved = False

    def _publish(self) -> None:
        """Make these weights the run's model, unless validation found earlier ones better."""
        step, best = self._progress.step, self._progress.best
        if best is None or best["step"] == step:
            notes = {"step": step, "length_ratio": self._translator.length_ratio}
            write_tensors(self._folder.model, self._weights.named(self._weights.values), notes)

    def _state(self) -> dict[str, Tensor]:
        buffers = {"weights": self._weights.values, **self._optimizer.moments}
        return {
            f"{kind}/{name}": tensor
            for kind, flat in buffers.items()
            for name, tensor in self._weights.named(flat).items()
        }

    def _record(self, kind: str, **figures: object) -> None:
        peak = self._engine.device.peak_bytes()
        event = {"event": kind, "step": self._progress.step, **figures, "peak_bytes": peak}
        self._folder.append_to_log(event)
        self._on_event(event)

    def _seconds(self) -> float:
        return time.monotonic() - self._clock_start
