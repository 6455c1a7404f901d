"""Joining the ranks, having a task prepare its run, and training it to a limit."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from scrimp.backends._registration import CHAT
from scrimp.distributed._group import Ranks
from scrimp.distributed._joining import joined
from scrimp.distributed._launch import launch
from scrimp.errors import InputError, ScrimpError
from scrimp.memory._allocator import without_collecting
from scrimp.memory._devices import Device, get_device, working_on
from scrimp.memory._overrun import keeping_to
from scrimp.memory._workspace import workspace
from scrimp.runs._folder import RunFolder
from scrimp.runs._interrupts import deferred_interrupts
from scrimp.runs._loop import Event, Loop
from scrimp.settings._config import TrainConfig
from scrimp.tasks._opening import Found
from scrimp.tasks._protocols import Prepared, Session
from scrimp.tasks._reporting import write_report
from scrimp.tasks._result import TrainResult
from scrimp.utils._forking import usable_threads

_log = logging.getLogger("scrimp")
_NO_SCORE = (
    "There is no --valid, so this run gets no score. In a new run, --holdout 500 would set that "
    "many pairs aside for one."
)
_SLOW_BF16 = (
    "This device has no bf16 instructions, so bf16 is slower than fp32, and far slower for a "
    "Hugging Face model. For a new run, leave out --precision."
)


def plan_session(config: TrainConfig, found: Found) -> dict[str, Any]:
    """Return the summary that `scrimp plan --json` prints."""
    with _working(config) as (device, ranks):
        session, opening = _session_of(found, ranks)
        return session.plan(config, opening, device, ranks)


def run_session(
    config: TrainConfig, found: Found, folder: RunFolder, on_event: Callable[[Event], None]
) -> TrainResult:
    with _working(config) as (device, ranks):
        session, opening = _session_of(found, ranks)
        prepared = session.prepare(config, opening, folder, device, ranks)
        run, task, learner, progress, _ = prepared
        budget = learner.memory().budget_bytes
        if ranks.is_rank_zero:
            _advise(prepared)
        total = run.length.total_updates(task.per_epoch)
        schedule = run.update.schedule(total)
        loop = Loop(task, learner, run.length, schedule, folder, progress, on_event)
        with deferred_interrupts() as stop, keeping_to(device, budget):
            on_event(_start_event(prepared, total))
            try:
                limit = loop.run(stop)
            finally:
                workspace(device.torch).release()
    if limit is None:
        raise KeyboardInterrupt(f"The run is saved at update {progress.step}.")
    if ranks.is_rank_zero:
        try:
            write_report(folder, progress)
        except InputError as error:  # no reason to fail a run that is trained and saved
            _log.warning(f"No report was written. {error}")
    return TrainResult(
        folder=folder.path,
        steps=progress.step,
        stopped_by=limit,
        best=progress.best,
        peak_bytes=device.peak_bytes(),
        budget_bytes=budget,
        start=progress.start,
    )


def _session_of(found: Found, ranks: Ranks) -> tuple[Session, object]:
    """Return the task that rank 0 has found, and its opening. Its error is raised on every rank."""
    with ranks.together():
        if isinstance(found, ScrimpError):
            raise found
    task = ranks.broadcast(found.task if found else None)
    opening = found.opening if found else None
    with without_collecting():
        if task == CHAT:
            from scrimp.tasks.chat import _session as chat

            return chat, opening
        from scrimp.tasks.translation.training import _session as translation

        return translation, opening


def _advise(prepared: Prepared) -> None:
    config = prepared.run.config
    learner = prepared.learner
    if config.train and config.holdout is None and not prepared.task.can_validate:
        _log.info(_NO_SCORE)
    if learner.memory().precision == "bf16" and not learner.device.has_fast_bf16():
        _log.warning(_SLOW_BF16)


def _start_event(prepared: Prepared, total: int | None) -> Event:
    learner = prepared.learner
    memory = learner.memory()
    return {
        "event": "start",
        "step": prepared.progress.step,
        "seconds": prepared.progress.seconds,
        "total_steps": total,
        "max_len": prepared.run.text.max_len,
        **prepared.facts,
        "parameters": memory.parameters,
        "device": str(learner.device.torch),
        "ranks": learner.ranks.size,
        "precision": memory.precision,
        "streams": memory.offloads,
        "budget_bytes": memory.budget_bytes,
        "predicted_peak_bytes": memory.predicted_peak_bytes,
    }


@contextmanager
def _working(config: TrainConfig) -> Iterator[tuple[Device, Ranks]]:
    """Set up the device and join the process group for the duration of the block."""
    if ":" in config.device and launch().local_size > 1:
        raise InputError(
            f"--device {config.device} would put every rank of this machine on one card. "
            "Pass --device cuda, and choose the cards with CUDA_VISIBLE_DEVICES."
        )
    device = get_device(config.device)
    with working_on(device, usable_threads(config.threads)), joined(device) as ranks:
        yield device, ranks
