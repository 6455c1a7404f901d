"""Planning a translation run, and assembling it if it fits its budget."""

import logging
from dataclasses import asdict, replace
from typing import Any

from scrimp.backends._registration import Implementation
from scrimp.backends._registry import BACKENDS
from scrimp.distributed._group import Ranks
from scrimp.memory._devices import Device
from scrimp.runs._folder import RunFolder
from scrimp.settings._config import TrainConfig
from scrimp.settings._resolve import ResolvedRun
from scrimp.tasks._protocols import Prepared
from scrimp.tasks._resuming import begin, record
from scrimp.tasks.translation.preprocess._texts import Texts
from scrimp.tasks.translation.training._data_loader import DataLoader
from scrimp.tasks.translation.training._opening import Opening, broadcast_opening
from scrimp.tasks.translation.training._task import TranslationTask

_log = logging.getLogger("scrimp")


def plan(
    config: TrainConfig, opening: Opening | None, device: Device, ranks: Ranks
) -> dict[str, Any]:
    opening = broadcast_opening(config, opening, ranks)
    implementation = BACKENDS[opening.backend].load()
    run = _with_kernels(opening, implementation, device, ranks)
    assert implementation.planner is not None
    return implementation.planner(run, opening.inputs, device, ranks, for_later=True).summary()


def prepare(
    config: TrainConfig, opening: Opening | None, folder: RunFolder, device: Device, ranks: Ranks
) -> Prepared:
    opening = broadcast_opening(config, opening, ranks)
    progress = opening.progress
    registration = BACKENDS[opening.backend]
    implementation = registration.load()
    run = _with_kernels(opening, implementation, device, ranks)
    progress.kernels = run.kernels
    assert implementation.planner is not None
    planner = implementation.planner(run, opening.inputs, device, ranks, progress.runtime_bytes)
    with ranks.together():
        progress.runtime_bytes = planner.require_fit()

    tokenizer = planner.tokenizer
    progress.made_with = record(run, registration, tokenizer.files())
    texts = None
    with ranks.together():
        if ranks.is_rank_zero:
            begin(folder, run, registration, tokenizer.files(), progress)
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
    task = TranslationTask(run.objectives, texts, loader, backend, progress)
    total = run.length.total_updates(task.per_epoch)
    with ranks.together():
        if ranks.is_rank_zero and total:
            run.objectives.check_active(total)
    facts = {
        "texts": {name: asdict(counts) for name, counts in loader.counts.items()},
        "held_out": (run.config.holdout or 0) * len(run.objectives.holdouts),
        "examples": opening.inputs.examples,
        "vocab_size": len(tokenizer),
    }
    return Prepared(run, task, backend, progress, facts)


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
