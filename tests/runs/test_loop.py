"""The loop, run on a task that has no languages and no BLEU: fitting a straight line."""

import json
from contextlib import nullcontext
from itertools import count
from typing import NamedTuple

import pytest
import torch

from scrimp.checkpoint._saving import Saved, load
from scrimp.distributed._group import ALONE
from scrimp.memory._devices import get_device
from scrimp.optim._schedule import Schedule
from scrimp.runs._folder import RunFolder
from scrimp.runs._length import Length
from scrimp.runs._loop import Loop
from scrimp.runs._progress import Progress
from scrimp.runs._protocols import MemoryReport, Update
from scrimp.runs._record import record_of

LINE = torch.tensor([3.0, -1.0])


class Points(NamedTuple):
    inputs: torch.Tensor
    weight: float = 1.0
    target_tokens: int = 16


class Line:
    device = get_device("cpu")
    ranks = ALONE

    def __init__(self):
        self.values = torch.zeros(2)
        self.momentum = torch.zeros(2)

    def update(self, batches, step, lr):
        (points,) = batches
        errors = points.inputs @ (self.values - LINE)
        gradient = 2 * errors @ points.inputs / len(errors)
        self.values -= lr * self.momentum.mul_(0.5).add_(gradient)
        return Update([errors.square().mean().item()], gradient.norm().item())

    def weights(self):
        return [Saved({"line": (2,)}, self.values)]

    def state(self):
        return [*self.weights(), Saved({"momentum": (2,)}, self.momentum)]

    def after_load(self, optimizer_steps):
        pass

    def ema_weights(self):
        return nullcontext()

    def memory(self):
        return MemoryReport(2**32, 2**31, {}, 2, "fp32", offloads=False)


class Fitting:
    """Validation measures the distance to `goal`, which training may go past."""

    per_epoch = 10
    can_validate = True

    def __init__(self, line, goal):
        self._line = line
        self._goal = goal

    def batches(self, first_step):
        generators = (torch.Generator().manual_seed(step) for step in count(first_step))
        return nullcontext({"points": Points(torch.randn(16, 2, generator=g))} for g in generators)

    def validate(self, stop):
        return {"distance": torch.dist(self._line.values, self._goal).item()}

    def merit(self, scores):
        return (-scores["distance"],)

    def caveats(self):
        return {}

    def samples(self):
        return [["line", "", str(self._line.values.tolist()), str(self._goal.tolist())]]

    def model_metadata(self):
        return {"degree": 1}


def fit(path, goal=LINE, stop=lambda: False, **limits):
    folder = RunFolder(path)
    line = Line()
    with folder.claimed():
        progress = folder.find_progress() or Progress(made_with=record_of({}, {}))
        folder.begin("format_version = 5\n", {}, progress)
        length = Length(valid_every=5, save_every=5, **limits)
        schedule = Schedule(0.03, warmup=0, cooldown=0, total=None)
        loop = Loop(Fitting(line, goal), line, length, schedule, folder, progress, lambda _: None)
        return loop.run(stop), progress


def saved_line(path):
    line = Line()
    load(RunFolder(path).model, line.weights(), ALONE, "")
    return line.values


def losses(path):
    events = map(json.loads, (path / "log.jsonl").read_text().splitlines())
    return [event["loss"] for event in events if event["event"] == "update"]


def test_it_learns_and_saves_the_tasks_metadata(tmp_path):
    limit, progress = fit(tmp_path, epochs=8)
    assert (limit, progress.step) == ("epochs", 80)
    torch.testing.assert_close(saved_line(tmp_path), LINE, atol=1e-3, rtol=0)
    assert RunFolder(tmp_path).model_metadata()["degree"] == 1


def test_the_task_picks_the_best_weights_and_patience_follows_it(tmp_path):
    goal = LINE / 2
    limit, progress = fit(tmp_path, goal, patience=3)
    assert (limit, progress.step) == ("patience", progress.best["step"] + 15)
    assert torch.dist(saved_line(tmp_path), goal) == pytest.approx(progress.best["distance"])


def test_a_stopped_run_resumes_to_the_same_weights(tmp_path):
    fit(tmp_path / "whole", steps=20)
    calls = count()
    limit, progress = fit(tmp_path / "parts", stop=lambda: next(calls) > 7, steps=20)
    assert limit is None and 0 < progress.step < 20
    fit(tmp_path / "parts", steps=20)
    assert losses(tmp_path / "parts") == losses(tmp_path / "whole")
    assert torch.equal(saved_line(tmp_path / "parts"), saved_line(tmp_path / "whole"))
