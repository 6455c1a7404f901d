"""Progress on standard error: a live bar on a terminal, plain lines anywhere else."""

import math
import time
from collections import deque
from datetime import timedelta
from statistics import fmean
from typing import Any, Self

from rich.progress import BarColumn, Progress, TextColumn

from scrimp.cli._console import LINE_SECONDS, say, shared_console
from scrimp.cli._examples import show_examples
from scrimp.memory._sizes import format_size
from scrimp.settings._config import TrainConfig
from scrimp.tasks._result import TrainResult
from scrimp.text._significance import verdict

_BAR_SECONDS = 0.2  # between two drawings of the bar
_UPDATES_TO_FORECAST = 3
_RECENT_UPDATES = 30  # the loss and the speed are averaged over these, as one batch is noisy


class TrainingDisplay:
    """Shows the events of a training run on the console."""

    def __init__(self, config: TrainConfig) -> None:
        self._config = config
        self._recent: deque[dict[str, Any]] = deque(maxlen=_RECENT_UPDATES)
        self._start: dict[str, Any] = {}
        self._began = time.monotonic()
        self._shown = -math.inf
        # Refreshed by hand: a thread would compete with training for the interpreter.
        self._bar = Progress(
            BarColumn(bar_width=None),
            TextColumn("{task.description}", markup=False),
            console=shared_console(),
            auto_refresh=False,
            transient=True,
            expand=True,
        )
        self._task = self._bar.add_task("Starting", total=None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def show(self, event: dict[str, Any]) -> None:
        if event["event"] == "start":
            self._show_start(event)
        elif event["event"] == "update":
            self._show_update(event)
        elif event["event"] == "validation":
            _show_validation(event)

    def finish(self, result: TrainResult) -> None:
        elapsed = timedelta(seconds=round(time.monotonic() - self._began))
        say(
            f"Reached --{result.stopped_by} at update {result.steps} in {elapsed}. "
            f"Peak memory {format_size(result.peak_bytes)} of {format_size(result.budget_bytes)}."
        )

    def _show_start(self, event: dict[str, Any]) -> None:
        self._start = event | {"at": time.monotonic()}
        if "counts" in event:
            show_examples(event)
        else:
            _show_texts(event)
        _show_model(event)
        budget = format_size(event["budget_bytes"])
        if self._config.memory is None:
            budget += " (80% of what is available)"
        say(f"Budget {budget}; planned peak {format_size(event['predicted_peak_bytes'])}.")
        if event["streams"]:
            say("What does not fit is offloaded. The update is the same.")
        if event["step"]:
            say(f"Resuming from the checkpoint of update {event['step']}.")
        if event.get("held_out"):
            say(f"{event['held_out']:,} pairs are held out for validation.")
        if shared_console().is_terminal:
            self._bar.start()

    def _show_update(self, event: dict[str, Any]) -> None:
        self._recent.append(event)
        now = time.monotonic()
        self._forecast(event)
        has_bar = self._bar.live.is_started
        interval = _BAR_SECONDS if has_bar else LINE_SECONDS
        if now - self._shown < interval:
            return
        self._shown = now
        status = self._status(event, now)
        if has_bar:
            total = self._start["total_steps"]
            self._bar.update(self._task, description=status, completed=event["step"], total=total)
            self._bar.refresh()
        else:
            say(f"Update {status}")

    def _forecast(self, event: dict[str, Any]) -> None:
        """Say once what is to come. The first update also measures the model, so it is slower."""
        start = self._start
        if event["step"] - start["step"] != _UPDATES_TO_FORECAST or not start.get("saving_bytes"):
            return
        _, *later = self._recent
        left = start["total_steps"] - event["step"]
        seconds = left * fmean(update["seconds"] for update in later)
        offloading = fmean(update["written_bytes"] for update in later)
        written = start["saving_bytes"] + round(offloading * (left + _UPDATES_TO_FORECAST))
        say(
            f"The updates will take about {timedelta(seconds=round(seconds))} more, and the run "
            f"will write about {format_size(written)} to disk in all."
        )

    def _status(self, event: dict[str, Any], now: float) -> str:
        tokens = sum(update["target_tokens"] for update in self._recent) or 1
        loss = sum(update["loss"] * update["target_tokens"] for update in self._recent) / tokens
        rate = tokens / sum(update["seconds"] for update in self._recent)
        peak = format_size(event["peak_bytes"])
        budget = format_size(self._start["budget_bytes"])
        seconds_left = self._seconds_left(event["step"], now)

        status = str(event["step"])
        if self._start["total_steps"]:
            status += f"/{self._start['total_steps']}"
        status += f"  loss {loss:.3f}  {rate:,.0f} tokens/s  {peak} of {budget}"
        if seconds_left < math.inf:
            status += f"  {timedelta(seconds=round(seconds_left))} left"
        return status

    def _seconds_left(self, step: int, now: float) -> float:
        start = self._start
        elapsed = now - start["at"]
        left = math.inf
        if start["total_steps"]:
            left = (start["total_steps"] - step) * elapsed / (step - start["step"])
        if self._config.minutes is not None:
            left = min(left, 60 * self._config.minutes - start["seconds"] - elapsed)
        return max(0, left)


def show_weights(result: TrainResult) -> None:
    """Say which weights a finished run has kept, and how they compare with the starting ones."""
    which = "the latest"
    if result.best:
        which = f"the best, from update {result.best['step']}"
    if result.best and result.start:
        before = _bleu_and_loss(result.start)
        after = _bleu_and_loss(result.best)
        say(f"{_validation_name(result.best)} before training: {before}. After: {after}.")
        if "p_value" in result.best:
            what = "BLEU" if "bleu" in result.best else "loss"
            say(f"The change in {what} {verdict(result.best['p_value'])}.")
        if not result.best["step"]:
            which = "the starting ones, as no update validated better. Try another --lr"
    say(f"The weights in {result.folder} are {which}.")


def _show_texts(start: dict[str, Any]) -> None:
    for name, text in start["texts"].items():
        is_parallel = text["source_tokens"] > 0
        unit = "pairs" if is_parallel else "lines"
        blank = "with a blank side" if is_parallel else "blank"
        left_out = [
            f"{text['blank']:,} {blank}",
            f"{text['too_long']:,} longer than --max-len {start['max_len']}",
        ]
        if text["held_out"]:
            left_out.append(f"{text['held_out']:,} for validation")
        say(f"{name}: {text['pairs']:,} {unit}. Left out: {', '.join(left_out)}.")
    for path, line, sides in start["examples"]:
        say(f"  {path}, line {line}: " + "\n    → ".join(sides), style="dim")


def _show_model(start: dict[str, Any]) -> None:
    where = f"in {start['precision']} on {start['device']}"
    if start["ranks"] > 1:
        where += f", in {start['ranks']} ranks with a budget each"
    say(f"{start['parameters']:,} parameters and {start['vocab_size']:,} subwords, {where}.")
    if start.get("trained_parameters", math.inf) < start["parameters"]:
        say(f"{start['trained_parameters']:,} of the parameters are trained.")


def _show_validation(event: dict[str, Any]) -> None:
    figures = f"loss {event['loss']:.3f}"
    if "bleu" in event:
        figures += f"  BLEU {event['bleu']:.2f}"
    if len(event.get("directions", ())) > 1:
        each = [f"{name} {scores['bleu']:.2f}" for name, scores in event["directions"].items()]
        figures += f" ({', '.join(each)})"
    if event["best"]:
        figures += "  best so far"
    say(f"{_validation_name(event)} at update {event['step']}: {figures}")


def _bleu_and_loss(scores: dict[str, Any]) -> str:
    loss = f"loss {scores['loss']:.3f}"
    return f"BLEU {scores['bleu']:.2f}, {loss}" if "bleu" in scores else loss


def _validation_name(scores: dict[str, Any]) -> str:
    return "Validation on seen text" if scores.get("on_seen_text") else "Validation"
