"""Progress on standard error: a live bar on a terminal, plain lines anywhere else."""

import math
import time
from collections import deque
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Any, Self, TypeVar

from rich.progress import BarColumn, Progress, TextColumn

from scrimp.cli._console import console, say
from scrimp.memory._sizes import format_size
from scrimp.settings._config import TrainConfig
from scrimp.tasks.translation.training._result import TrainResult

_Line = TypeVar("_Line")
_BAR_SECONDS = 0.2
_LINE_SECONDS = 15


class TrainingDisplay:
    """Shows the events of a training run on the console."""

    def __init__(self, config: TrainConfig) -> None:
        self._config = config
        self._recent: deque[dict[str, Any]] = deque(maxlen=30)
        self._start: dict[str, Any] = {}
        self._began = time.monotonic()
        self._shown = -math.inf
        # Refreshed by hand: a thread would compete with training for the interpreter.
        self._bar = Progress(
            BarColumn(bar_width=None),
            TextColumn("{task.description}", markup=False),
            console=console,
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
            mark = "  best so far" if event["best"] else ""
            each = [f"{name} {scores['bleu']:.2f}" for name, scores in event["directions"].items()]
            detail = f" ({', '.join(each)})" if len(each) > 1 else ""
            scores = f"loss {event['loss']:.3f}  BLEU {event['bleu']:.2f}"
            say(f"{validation_name(event)} at update {event['step']}: {scores}{detail}{mark}")

    def finish(self, result: TrainResult) -> None:
        elapsed = timedelta(seconds=round(time.monotonic() - self._began))
        say(
            f"Reached --{result.stopped_by} at update {result.steps} in {elapsed}. "
            f"Peak memory {format_size(result.peak_bytes)} of {format_size(result.budget_bytes)}."
        )

    def _show_start(self, event: dict[str, Any]) -> None:
        self._start = event | {"at": time.monotonic()}
        several = f", in {event['ranks']} ranks with a budget each" if event["ranks"] > 1 else ""
        for name, text in event["texts"].items():
            unit = "pairs" if text["source_tokens"] else "lines"
            blank = "with a blank side" if text["source_tokens"] else "blank"
            held_out = f", {text['held_out']:,} for validation" if text["held_out"] else ""
            say(
                f"{name}: {text['pairs']:,} {unit}. Left out: {text['blank']:,} {blank}, "
                f"{text['too_long']:,} longer than --max-len {event['max_len']}{held_out}."
            )
        for path, line, sides in event["examples"]:
            say(f"  {path}, line {line}: " + "\n    → ".join(sides), style="dim")
        say(
            f"{event['parameters']:,} parameters and {event['vocab_size']:,} subwords, "
            f"in {event['precision']} on {event['device']}{several}."
        )
        origin = " (80% of what is available)" if self._config.memory is None else ""
        budget, peak = map(format_size, (event["budget_bytes"], event["predicted_peak_bytes"]))
        say(f"Budget {budget}{origin}; planned peak {peak}.")
        if event["streams"]:
            say("What does not fit is offloaded. The update is the same.")
        if event["step"]:
            say(f"Resuming from the checkpoint of update {event['step']}.")
        if event["held_out"]:
            say(f"{event['held_out']:,} pairs are held out for validation.")
        if console.is_terminal:
            self._bar.start()

    def _show_update(self, event: dict[str, Any]) -> None:
        self._recent.append(event)
        now, live = time.monotonic(), self._bar.live.is_started
        if now - self._shown < (_BAR_SECONDS if live else _LINE_SECONDS):
            return
        self._shown = now
        step, total = event["step"], self._start["total_steps"]
        tokens = sum(update["target_tokens"] for update in self._recent) or 1
        loss = sum(update["loss"] * update["target_tokens"] for update in self._recent) / tokens
        rate = tokens / sum(update["seconds"] for update in self._recent)
        peak, budget = format_size(event["peak_bytes"]), format_size(self._start["budget_bytes"])
        status = f"{step}/{total}" if total else f"{step}"
        status += f"  loss {loss:.3f}  {rate:,.0f} tokens/s  {peak} of {budget}"
        if (left := self._seconds_left(step, now)) < math.inf:
            status += f"  {timedelta(seconds=round(left))} left"
        if live:
            self._bar.update(self._task, description=status, completed=step, total=total)
            self._bar.refresh()
        else:
            say(f"Update {status}")

    def _seconds_left(self, step: int, now: float) -> float:
        start, left = self._start, math.inf
        elapsed = now - start["at"]
        if start["total_steps"]:
            left = (start["total_steps"] - step) * elapsed / (step - start["step"])
        if self._config.minutes is not None:
            left = min(left, 60 * self._config.minutes - start["seconds"] - elapsed)
        return max(0, left)


def validation_name(scores: dict[str, Any]) -> str:
    return "Validation on seen text" if scores.get("on_seen_text") else "Validation"


def counting_lines(blocks: Iterable[list[_Line]]) -> Iterator[list[_Line]]:
    """Yield the translated blocks unchanged, and periodically report how many lines are done."""
    began = shown = time.monotonic()
    count = 0
    for block in blocks:
        yield block
        count, now = count + len(block), time.monotonic()
        if now - shown >= _LINE_SECONDS and len(block) > 1:  # single lines are someone typing
            say(f"Translated {count:,} lines, {count / (now - began):,.0f} a second.")
            shown = now
