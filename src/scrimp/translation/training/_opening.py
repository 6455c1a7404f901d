"""The start of a run: rank 0 reads the text and the run folder, and broadcasts the result."""

from __future__ import annotations

from dataclasses import asdict, dataclass, fields, replace
from typing import TYPE_CHECKING, Any

from scrimp.errors import InputError, ScrimpError
from scrimp.text._sources import absolute_names
from scrimp.translation.backends._registry import BACKENDS, backend_for, backend_of
from scrimp.translation.config._config import (
    FILE_LISTS,
    FILES,
    TrainConfig,
    flag,
    usual_defaults_in,
)
from scrimp.translation.config._resolve import ResolvedRun, resolve
from scrimp.translation.config._text_files import TextFiles
from scrimp.translation.preprocess._inputs import Inputs, Learning, examine
from scrimp.translation.run._folder import Progress, RunFolder
from scrimp.translation.run._parent import parents_settings
from scrimp.translation.training._resuming import check_same_data, check_same_settings

if TYPE_CHECKING:
    from scrimp.distributed._group import Ranks


@dataclass(frozen=True)
class Opening:
    """Everything that is known about a run before its model is planned."""

    run: ResolvedRun
    backend: str
    inputs: Inputs
    progress: Progress
    decided: dict[str, Any]  # settings that follow from files, which other machines may not have


def open_run(config: TrainConfig, folder: RunFolder | None) -> Opening:
    """Check the text, and the saved run in `folder` if there is one, without importing torch."""
    decided = parents_settings(config)
    files = TextFiles(config)
    for name, listed in files.by_setting.items():
        if any(file.tabular for file in listed):
            decided[name] = absolute_names(listed)
    progress = folder.find_progress() if folder else None
    if folder and progress:
        decided |= usual_defaults_in(folder.read_run().config, config)
    run = resolve(
        replace(config, **{n: v for n, v in decided.items() if n not in FILE_LISTS}), files
    )
    if folder and config.patience and not (config.valid or run.objectives.round_trips):
        raise InputError("--patience counts validations, so it needs --valid SOURCE TARGET.")
    if folder is None or progress is None:
        backend = backend_for(run.config)
        inputs = examine(run, learn=BACKENDS[backend].learns_vocabulary)
        return Opening(run, backend, inputs, Progress(fingerprints=inputs.fingerprints), decided)
    check_same_settings(run.config, folder)
    learn = BACKENDS[backend := backend_of(folder)].learns_vocabulary
    inputs = examine(run, folder.vocab if learn else None, learn=learn)
    check_same_data(run, inputs, progress, folder)
    return Opening(run, backend, inputs, progress, decided)


def broadcast_opening(
    config: TrainConfig, found: Opening | ScrimpError | None, ranks: Ranks
) -> Opening:
    """Return rank 0's `Opening` on every rank, or raise its error on every rank.

    Raise `InputError` if a rank's settings differ from those of rank 0.
    """
    with ranks.together():
        if isinstance(found, ScrimpError):
            raise found
    vocabulary = ranks.broadcast_bytes((found and found.inputs.vocabulary) or b"")
    inputs = ranks.broadcast(found and asdict(replace(found.inputs, vocabulary=None)))
    sent = found and [found.backend, asdict(found.progress), found.decided]
    backend, progress, decided = ranks.broadcast(sent)
    with ranks.together():
        run = found.run if found else resolve(replace(config, **decided))
    ours = _common_settings(run)
    of_rank_zero = ranks.broadcast(ours)
    with ranks.together():
        if other := [flag(name) for name in ours if ours[name] != of_rank_zero.get(name)]:
            raise InputError(
                f"Rank {ranks.rank} differs from rank 0 in {', '.join(other)}. "
                "Run the same command on every machine."
            )
    inputs |= {"vocabulary": vocabulary or None, "learning": Learning(**inputs["learning"])}
    return found or Opening(run, backend, Inputs(**inputs), Progress(**progress), decided)


def _common_settings(run: ResolvedRun) -> dict[str, str]:
    """Return the settings that all ranks must agree on: everything but budgets and paths."""
    common, config, files = {}, run.config, run.files.by_setting
    for setting in fields(config):
        value = getattr(config, setting.name)
        if setting.name in FILE_LISTS:
            value = [file.language for file in files[setting.name]]
        elif setting.name in FILES:
            value = setting.name in ("init", "pretrained_emb") and bool(value)
        if setting.metadata["group"] != "Budget":
            common[setting.name] = str(value)
    return common
