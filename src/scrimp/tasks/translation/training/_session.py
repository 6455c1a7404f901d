"""Planning a training run, and assembling and running it if it fits its budget."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

from scrimp.backends._protocols import Trainable
from scrimp.backends._registration import Implementation, Registration
from scrimp.backends._registry import BACKENDS, backend_of
from scrimp.distributed._group import Ranks
from scrimp.distributed._joining import joined
from scrimp.distributed._launch import launch
from scrimp.errors import InputError
from scrimp.memory._devices import Device, get_device, working_on
from scrimp.memory._overrun import keeping_to
from scrimp.memory._workspace import workspace
from scrimp.runs._folder import RunFolder
from scrimp.runs._interrupts import deferred_interrupts
from scrimp.runs._loop import Event, Loop
from scrimp.runs._progress import Progress
from scrimp.runs._record import Record, record_of
from scrimp.settings._config import TrainConfig
from scrimp.settings._config_file import to_toml
from scrimp.settings._resolve import ResolvedRun
from scrimp.settings._saved import recorded_settings
from scrimp.tasks.translation.preprocess._texts import Texts
from scrimp.tasks.translation.training._data_loader import DataLoader
from scrimp.tasks.translation.training._opening import Found, Opening, broadcast_opening
from scrimp.tasks.translation.training._reporting import write_report
from scrimp.tasks.translation.training._result import TrainResult
from scrimp.tasks.translation.training._task import TranslationTask
from scrimp.text._tokenizer import Tokenizer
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
        opening = broadcast_opening(config, found, ranks)
        implementation = BACKENDS[opening.backend].load()
        run = _with_kernels(opening, implementation, device, ranks)
        return implementation.planner(run, opening.inputs, device, ranks, for_later=True).summary()


def run_session(
    config: TrainConfig, found: Found, folder: RunFolder, on_event: Callable[[Event], None]
) -> TrainResult:
    """Check that the run fits, build its data loader and model, and train to a limit."""
    with _working(config) as (device, ranks):
        opening = broadcast_opening(config, found, ranks)
        progress = opening.progress
        registration = BACKENDS[opening.backend]
        implementation = registration.load()
        run = _with_kernels(opening, implementation, device, ranks)
        progress.kernels = run.kernels
        planner = implementation.planner(run, opening.inputs, device, ranks, progress.runtime_bytes)
        with ranks.together():
            progress.runtime_bytes = planner.require_fit()

        tokenizer = planner.tokenizer
        progress.made_with = _record(run, registration, tokenizer)
        texts = None
        with ranks.together():
            if ranks.is_rank_zero:
                _begin(folder, run, registration, tokenizer, progress)
                texts = Texts(run, opening.inputs, tokenizer, folder.corpus)
                if run.config.init and not progress.step:
                    texts.report_unknown_tokens(registration.unknown_tokens_advice)
        if registration.is_pretrained and not progress.step:
            progress.validated_step = -1  # so that training has to beat the start
        if run.config.word_swap and not progress.step:
            progress.lexicons = ranks.broadcast(texts and texts.lexicons())
        loader = DataLoader(run, texts, progress.lexicons, tokenizer, ranks)
        device.release_cached()

        backend = planner.build(progress.lexicons, resuming=bool(progress.step))
        memory = backend.memory()
        task = TranslationTask(run.objectives, texts, loader, backend)
        if ranks.is_rank_zero:
            _advise(run.config, task, backend)
        total = run.length.total_updates(task.per_epoch)
        schedule = run.update.schedule(total)
        loop = Loop(task, backend, run.length, schedule, folder, progress, on_event)
        with ranks.together():
            if ranks.is_rank_zero and total:
                run.objectives.check_active(total)
        with deferred_interrupts() as stop, keeping_to(device, memory.budget_bytes):
            on_event(_start_event(opening, total, loader, backend))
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
        budget_bytes=memory.budget_bytes,
        start=progress.start,
    )


def _record(run: ResolvedRun, registration: Registration, tokenizer: Tokenizer) -> Record:
    files = tokenizer.files()
    fixed = {name: files[name] for name in files.keys() - registration.editable_files}
    return record_of(recorded_settings(run.config, registration.unused_settings), fixed)


def _begin(
    folder: RunFolder,
    run: ResolvedRun,
    registration: Registration,
    tokenizer: Tokenizer,
    progress: Progress,
) -> None:
    settings = to_toml(run.config, run.files, registration.name, registration.unused_settings)
    stale = backend_of(folder).file_names if folder.is_ours() else ()
    folder.begin(settings, tokenizer.files(), progress, stale)


def _advise(config: TrainConfig, task: TranslationTask, backend: Trainable) -> None:
    if config.train and config.holdout is None and not task.can_validate:
        _log.info(_NO_SCORE)
    if backend.memory().precision == "bf16" and not backend.device.has_fast_bf16():
        _log.warning(_SLOW_BF16)


def _start_event(
    opening: Opening, total: int | None, loader: DataLoader, backend: Trainable
) -> Event:
    run = opening.run
    memory = backend.memory()
    return {
        "event": "start",
        "step": opening.progress.step,
        "seconds": opening.progress.seconds,
        "total_steps": total,
        "texts": {name: asdict(counts) for name, counts in loader.counts.items()},
        "max_len": run.text.max_len,
        "held_out": (run.config.holdout or 0) * len(run.objectives.holdouts),
        "examples": opening.inputs.examples,
        "vocab_size": len(backend.tokenizer),
        "parameters": memory.parameters,
        "device": str(backend.device.torch),
        "ranks": backend.ranks.size,
        "precision": memory.precision,
        "streams": memory.offloads,
        "budget_bytes": memory.budget_bytes,
        "predicted_peak_bytes": memory.predicted_peak_bytes,
    }


def _with_kernels(
    opening: Opening, implementation: Implementation, device: Device, ranks: Ranks
) -> ResolvedRun:
    """Choose the kernels that a run began with, or else the fastest that all ranks have."""
    first, *others = ranks.gather(implementation.kernels(device.torch))
    usable = [name for name in first if all(name in other for other in others)]
    wanted = opening.progress.kernels if opening.progress.step else usable[0]
    if wanted in usable:
        return replace(opening.run, kernels=wanted)
    if ranks.is_rank_zero:
        _log.warning(
            f"The run began with the {wanted} kernels, which cannot run here. It goes on with the "
            f"{usable[0]} kernels, whose results differ by rounding."
        )
    return replace(opening.run, kernels=usable[0])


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
