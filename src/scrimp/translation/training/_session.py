"""Planning a training run, and assembling and running it if it fits its budget."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

from scrimp.distributed._group import Ranks
from scrimp.distributed._joining import joined
from scrimp.distributed._launch import launch
from scrimp.errors import InputError
from scrimp.memory._devices import Device, get_device, working_on
from scrimp.memory._overrun import keeping_to
from scrimp.memory._workspace import workspace
from scrimp.ops.compiled._library import usable_kernels
from scrimp.translation.backends._registry import BACKENDS
from scrimp.translation.config._config import TrainConfig
from scrimp.translation.config._config_file import HUGGING_FACE, NATIVE
from scrimp.translation.config._resolve import ResolvedRun
from scrimp.translation.inference._lines import LineTranslator
from scrimp.translation.preprocess._texts import Texts
from scrimp.translation.run._folder import RunFolder, made_with
from scrimp.translation.run._reporting import write_report
from scrimp.translation.training._data_loader import DataLoader
from scrimp.translation.training._loop import Event, Loop, deferred_interrupts
from scrimp.translation.training._opening import Found, Opening, broadcast_opening
from scrimp.translation.training._result import TrainResult
from scrimp.translation.training._validation import Validation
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
_ADDS_CHARACTERS = "--add-language with the language's code adds the missing characters."


def plan_session(config: TrainConfig, found: Found) -> dict[str, Any]:
    """Return the summary that `scrimp plan --json` prints."""
    with _working(config) as (device, ranks):
        opening = broadcast_opening(config, found, ranks)
        planner = BACKENDS[opening.backend].load().planner
        run = _with_kernels(opening, device, ranks)
        return planner(run, opening.inputs, device, ranks, for_later=True).summary()


def run_session(
    config: TrainConfig, found: Found, folder: RunFolder, on_event: Callable[[Event], None]
) -> TrainResult:
    """Check that the run fits, build its data loader and model, and train to a limit."""
    with _working(config) as (device, ranks):
        opening = broadcast_opening(config, found, ranks)
        run, config = _with_kernels(opening, device, ranks), opening.run.config
        inputs, progress = opening.inputs, opening.progress
        progress.kernels = run.kernels
        make_planner = BACKENDS[opening.backend].load().planner
        planner = make_planner(run, inputs, device, ranks, progress.runtime_bytes)
        with ranks.together():
            progress.runtime_bytes = planner.require_fit()
        tokenizer, texts, is_pretrained = planner.tokenizer, None, opening.backend == HUGGING_FACE
        progress.made_with = made_with(run, opening.backend, tokenizer.files())
        with ranks.together():
            if ranks.is_rank_zero:
                folder.begin(run, opening.backend, tokenizer.files(), progress)
                texts = Texts(run, inputs, tokenizer, folder.corpus)
                if config.init and not progress.step:
                    texts.report_unknown_tokens(_ADDS_CHARACTERS * is_pretrained)
        if is_pretrained and not progress.step:
            progress.validated_step = -1  # so that training has to beat the start
        if config.word_swap and not progress.step:
            progress.lexicons = ranks.broadcast(texts and texts.lexicons())
        loader = DataLoader(run, texts, progress.lexicons, tokenizer, ranks)
        device.release_cached()

        backend = planner.build(progress.lexicons, resuming=bool(progress.step))
        translator = LineTranslator(backend, loader.length_ratio)
        validation, memory = Validation(run.objectives, texts, translator), backend.memory()
        if config.train and config.holdout is None and not validation and ranks.is_rank_zero:
            _log.info(_NO_SCORE)
        if memory.precision == "bf16" and not device.has_fast_bf16() and ranks.is_rank_zero:
            _log.warning(_SLOW_BF16)
        loop = Loop(run, backend, loader, validation, folder, progress, on_event)
        with ranks.together():
            if ranks.is_rank_zero and loop.total:
                run.objectives.check_active(loop.total)
        texts_read = {name: asdict(counts) for name, counts in loader.counts.items()}
        start = {
            "event": "start",
            "step": progress.step,
            "seconds": progress.seconds,
            "total_steps": loop.total,
            "corpus": next(iter(texts_read.values())),
            "texts": texts_read,
            "max_len": config.max_len,
            "held_out": (config.holdout or 0) * len(run.objectives.holdouts),
            "examples": inputs.examples,
            "vocab_size": len(tokenizer),
            "parameters": memory.parameters,
            "device": str(device.torch),
            "ranks": ranks.size,
            "precision": memory.precision,
            "streams": memory.offloads,
            "budget_bytes": memory.budget_bytes,
            "predicted_peak_bytes": memory.predicted_peak_bytes,
        }
        with deferred_interrupts() as stop, keeping_to(device, memory.budget_bytes):
            on_event(start)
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
    peak, budget = device.peak_bytes(), memory.budget_bytes
    best, before = progress.best, progress.start
    return TrainResult(folder.path, progress.step, limit, best, peak, budget, before)


def _with_kernels(opening: Opening, device: Device, ranks: Ranks) -> ResolvedRun:
    """Choose the kernels that a run began with, or else the fastest that all ranks have."""
    if opening.backend != NATIVE:
        return opening.run
    first, *others = ranks.gather(usable_kernels(device.torch))
    usable = [name for name in first if all(name in other for other in others)]
    wanted = opening.progress.kernels if opening.progress.step else usable[0]
    if wanted not in usable and ranks.is_rank_zero:
        _log.warning(
            f"The run began with the {wanted} kernels, which cannot run here. It goes on with the "
            f"{usable[0]} kernels, whose results differ by rounding."
        )
    return replace(opening.run, kernels=wanted if wanted in usable else usable[0])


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
