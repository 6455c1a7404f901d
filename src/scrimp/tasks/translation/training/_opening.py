"""The start of a run: rank 0 reads the text and the run folder, and broadcasts the result.

A command that resumes a run must have the same settings and data as that run.
"""

from __future__ import annotations

import logging
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from scrimp.backends._inputs import Inputs, Learning
from scrimp.backends._parent import parents_settings
from scrimp.backends._registry import backend_for, backend_of
from scrimp.errors import InputError
from scrimp.runs._folder import RunFolder
from scrimp.runs._progress import Progress
from scrimp.runs._record import flag
from scrimp.settings._config import TrainConfig
from scrimp.settings._resolve import ResolvedRun, resolve
from scrimp.settings._saved import read_run, recorded_settings
from scrimp.settings._text_files import TextFiles
from scrimp.settings._upgrade import kept_defaults, renamed_files, upgraded_progress
from scrimp.tasks._resuming import check_ranks_agree, check_same_settings, restore_small_files
from scrimp.tasks.translation.preprocess._inputs import examine
from scrimp.text._sources import absolute_names
from scrimp.text._vocabulary import Vocabulary

if TYPE_CHECKING:
    from scrimp.distributed._group import Ranks

_log = logging.getLogger("scrimp")


@dataclass(frozen=True)
class Opening:
    """Everything that is known about a run before its model is planned."""

    run: ResolvedRun
    backend: str
    inputs: Inputs
    progress: Progress
    decided: dict[str, Any]  # settings that follow from files, which other machines may not have


def open_run(config: TrainConfig, folder: RunFolder | None, progress: Progress | None) -> Opening:
    """Check the text, and the saved run in `folder` if there is one, without importing torch."""
    if folder and progress:
        return _resumed(config, folder, progress)
    files = TextFiles(config)
    decided = parents_settings(config, files)
    run = resolve(replace(config, **decided), files)
    if folder:
        _check_patience(run)
    backend = backend_for(run.config)
    inputs = examine(run, learn=backend.learns_vocabulary)
    progress = Progress(fingerprints=inputs.fingerprints)
    return Opening(run, backend.name, inputs, progress, decided | _tabular_files(files))


def open_for_plan(config: TrainConfig, *, sizes_given: bool) -> Opening:
    """`sizes_given` means that the files need not exist."""
    files = TextFiles(config)
    paths = [file.path for listed in files.by_setting.values() for file in listed]
    if config.pretrained_emb:
        paths.append(Path(config.pretrained_emb))
    missing = [path for path in paths if not path.exists()]
    if not sizes_given or not missing:
        return open_run(config, None, None)
    _log.warning(f"There is no {missing[0]}, so this plan is made without reading any file.")
    kept = "init", "vocab", "vocab_size", "tokens", "memory"
    sized = open_run(TrainConfig(**{name: getattr(config, name) for name in kept}), None, None)
    decided = parents_settings(config, None)
    return replace(sized, run=resolve(replace(config, **decided), files), decided=decided)


def _resumed(config: TrainConfig, folder: RunFolder, progress: Progress) -> Opening:
    backend = backend_of(folder)
    if not backend.learns_vocabulary:
        restore_small_files(config, backend, progress, folder)
    saved = read_run(folder)
    progress = upgraded_progress(progress, recorded_settings(saved.config, backend.unused_settings))
    rules = saved.files.reading.rules
    renamed = renamed_files(config, rules)
    config = replace(config, **renamed)
    files = TextFiles(config, rules)
    decided = kept_defaults(saved.config, config) | parents_settings(config, files, folder)
    run = resolve(replace(config, **decided), files)
    _check_patience(run)
    check_same_settings(run.config, backend, progress, folder)
    if backend.learns_vocabulary:
        inputs = examine(run, _saved_vocabulary(run.config, folder))
    else:
        inputs = examine(run, learn=False)
    _check_same_data(run, inputs, progress, folder)
    return Opening(run, backend.name, inputs, progress, renamed | decided | _tabular_files(files))


def _tabular_files(files: TextFiles) -> dict[str, Any]:
    """Name each list that has a table so that its languages are known without reading it."""
    return {
        name: absolute_names(listed)
        for name, listed in files.by_setting.items()
        if any(file.tabular for file in listed)
    }


def _check_patience(run: ResolvedRun) -> None:
    if run.length.patience and not (run.objectives.validation() or run.objectives.round_trips):
        raise InputError("--patience counts validations, so it needs --valid or --holdout.")


def broadcast_opening(config: TrainConfig, found: Opening | None, ranks: Ranks) -> Opening:
    """Return rank 0's `Opening` on every rank. Refuse a rank whose settings differ."""
    vocabulary = b""
    sent = None
    if found:
        vocabulary = found.inputs.vocabulary or b""
        facts = asdict(replace(found.inputs, vocabulary=None))
        sent = [found.backend, facts, asdict(found.progress), found.decided]
    vocabulary = ranks.broadcast_bytes(vocabulary)
    backend, inputs, progress, decided = ranks.broadcast(sent)
    with ranks.together():
        run = found.run if found else resolve(replace(config, **decided))
    check_ranks_agree(run, ranks)
    inputs |= {"vocabulary": vocabulary or None, "learning": Learning(**inputs["learning"])}
    return found or Opening(run, backend, Inputs(**inputs), Progress(**progress), decided)


def _saved_vocabulary(config: TrainConfig, folder: RunFolder) -> Path | None:
    """Return the run's vocabulary or, if that is lost, its parent's or None to learn it again."""
    try:
        Vocabulary.read_model(folder.vocab)
    except InputError:
        origin = config.vocab or (config.init and RunFolder(Path(config.init)).vocab)
        _log.warning(
            f"{folder.vocab} is missing or damaged. It is made again from "
            f"{origin or 'the training text'}, and checked against the checkpoint."
        )
        return Path(origin) if origin else None
    return folder.vocab


def _check_same_data(
    run: ResolvedRun, inputs: Inputs, progress: Progress, folder: RunFolder
) -> None:
    config = run.config
    listed = run.files.by_setting
    files: dict[str, list[Any]] = {name: [file.path for file in listed[name]] for name in listed}
    files |= {"vocab": [config.vocab or folder.vocab], "pretrained_emb": [config.pretrained_emb]}
    for name, now in inputs.fingerprints.items():
        before = progress.fingerprints.get(name, [])
        if now == before or (name == "vocab" and not inputs.vocabulary):  # no room to learn it
            continue
        if name == "vocab" and not config.vocab:
            raise InputError(
                f"{folder.vocab} changed since the run began. Restore the run's own, or move it "
                "away to have it made again."
                if folder.vocab.exists()
                else f"{folder.vocab} is missing, and making it again gave another vocabulary. "
                "Restore it from a backup, or give another --out to start a new run."
            )
        what = f"the number of files in {flag(name)}"
        if len(now) == len(before):
            marks = zip(files[name], now, before, strict=True)
            what = " and ".join(dict.fromkeys(str(file) for file, new, old in marks if new != old))
        raise InputError(
            f"Since the run in {folder.path} began, {what} changed. Restore {flag(name)} to "
            "resume it, or give another --out to start a new one."
        )
