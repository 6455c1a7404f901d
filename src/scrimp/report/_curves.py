"""Reducing a run's log of any length to curves of bounded size."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from scrimp.errors import InputError
from scrimp.text._reading import read_lines

Point = tuple[float, float]

MEMORY_NAMES = {"budget_bytes": "budget", "peak_bytes": "peak so far", "held_bytes": "held"}
_MOST_POINTS = 400  # about one for each unit of a chart's width


class _Bin(NamedTuple):
    """Neighbouring points that are drawn as one."""

    last_step: float
    size: int
    value: float  # their sum, or their peak


class Curve:
    """A series with a bounded number of points.

    When it is full, neighbouring points merge in pairs: into their mean or, with `peaks`, their
    maximum.
    """

    def __init__(self, *, peaks: bool = False) -> None:
        self._peaks = peaks
        self._width = 1  # the points in a full bin
        self._bins: list[_Bin] = []

    def add(self, step: float, value: object) -> None:
        """Add a point, unless `value` is not a finite number."""
        if not isinstance(value, int | float) or not math.isfinite(value):
            return
        point = _Bin(step, 1, value)
        if self._bins and self._bins[-1].size < self._width:
            self._bins[-1] = self._joined(self._bins[-1], point)
            return
        if len(self._bins) == _MOST_POINTS:
            self._bins = list(map(self._joined, self._bins[::2], self._bins[1::2]))
            self._width *= 2
        self._bins.append(point)

    @property
    def points(self) -> list[Point]:
        if self._peaks:
            return [(each.last_step, each.value) for each in self._bins]
        return [(each.last_step, each.value / each.size) for each in self._bins]

    def _joined(self, first: _Bin, second: _Bin) -> _Bin:
        size = first.size + second.size
        if self._peaks:
            return _Bin(second.last_step, size, max(first.value, second.value))
        return _Bin(second.last_step, size, first.value + second.value)


class Curves:
    """The memory, loss, BLEU and speed curves of a run, and its totals, read from its log."""

    def __init__(self, log: Path) -> None:
        self.memory = {key: Curve(peaks=True) for key in MEMORY_NAMES}
        self.loss = {"training": Curve(), "validation": Curve()}
        self.bleu: dict[str, Curve] = defaultdict(Curve)
        self.speed = Curve()
        self.updates = 0.0
        self.tokens = 0.0
        self.seconds = 0.0
        self.best: dict[str, Any] | None = None
        self.on_seen_text = False  # whether the model trained on what validation translates
        for line, event in _events(log):
            try:
                self._add(event)
            except (KeyError, TypeError, AttributeError, ValueError):
                raise _not_an_event(log, line) from None

    def _add(self, event: dict[str, Any]) -> None:
        step = float(event["step"])
        for key, curve in self.memory.items():
            curve.add(step, event.get(key))
        if event["event"] == "update":
            self.updates = step
            self.tokens += event["target_tokens"]
            self.seconds += event["seconds"]
            if event["target_tokens"]:
                self.loss["training"].add(step, event["loss"])
                self.speed.add(step, event["target_tokens"] / max(event["seconds"], 1e-9))
        elif event["event"] == "validation":
            self.on_seen_text |= bool(event.get("on_seen_text"))
            self.loss["validation"].add(step, event["loss"])
            by_direction = event.get("directions", {"BLEU": event}) if "bleu" in event else {}
            for name, scores in by_direction.items():
                self.bleu[name].add(step, scores["bleu"])
            if event["best"]:
                name = "bleu" if "bleu" in event else "loss"
                self.best = {"step": step, name: float(event[name] or 0)}


def _events(log: Path) -> Iterator[tuple[int, Any]]:
    """Yield (line number, event) for each line of the log.

    A malformed last line is ignored, since a running or killed run may have written half of it.
    """
    broken = None
    for line, text in enumerate(read_lines(log, "utf-8"), start=1):
        if broken:
            raise _not_an_event(log, broken)
        try:
            event = json.loads(text)
        except (ValueError, RecursionError):
            broken = line
        else:
            yield line, event


def _not_an_event(log: Path, line: int) -> InputError:
    return InputError(f"{log}, line {line}: this is not an event of a run. Remove the line.")
