"""The start of a run: rank 0 reads the text and the run folder, and broadcasts the result.

A command that resumes a run must have the same settings and data as that run.
"""

from __future__ import annotations

import logging
import zlib
from contextlib import suppress
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from scrimp.backends._inputs import Inputs, Learning
from scrimp.backends._parent import parents_settings
from scrimp.backends._registration import Registration
from scrimp.backends._registry import backend_for, backend_of
from scrimp.errors import InputError, ScrimpError
from scrimp.runs._folder import RunFolder
from scrimp.runs._progress import Progress
from scrimp.runs._record import changes, flag
from scrimp.settings._config import FILE_LISTS, FILES, TrainConfig
from scrimp.settings._resolve import ResolvedRun, resolve
from scrimp.settings._saved import read_run, recorded_settings
from scrimp.settings._text_files import TextFiles
from scrimp.settings._upgrade import kept_defaults, renamed_files, upgraded_progress
from scrimp.tasks.translation.preprocess._inputs import examine
from scrimp.text._sources import absolute_names
from scrimp.text._vocabulary import Vocabulary
from scrimp.utils._files import write_whole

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


Found = Opening | ScrimpError | None  # rank 0's result or error; None on the other ranks


def open_run(config: TrainConfig, folder: RunFolder | None) -> Opening:
    """Check the text, and the saved run in `folder` if there is one, without importing torch."""
    progress = folder.find_progress() if folder else None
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


def _resumed(config: TrainConfig, folder: RunFolder, progress: Progress) -> Opening:
    backend = backend_of(folder)
    if not backend.learns_vocabulary:
        _restore_tokenizer(config, backend, progress, folder)
    saved = read_run(folder)
    progress = upgraded_progress(progress, recorded_settings(saved.config, backend.unused_settings))
    rules = saved.files.reading.rules
    renamed = renamed_files(config, rules)
    config = replace(config, **renamed)
    files = TextFiles(config, rules)
    decided = kept_defaults(saved.config, config) | parents_settings(config, files, folder)
    run = resolve(replace(config, **decided), files)
    _check_patience(run)
    _check_same_settings(run.config, backend, progress, folder)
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


def broadcast_opening(config: TrainConfig, found: Found, ranks: Ranks) -> Opening:
    """Return rank 0's `Opening` on every rank, or raise its error on every rank.

    Raise `InputError` if a rank's settings differ from those of rank 0.
    """
    with ranks.together():
        if isinstance(found, ScrimpError):
            raise found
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
    ours = _common_settings(run)
    of_rank_zero = ranks.broadcast(ours)
    with ranks.together():
        other = [flag(name) for name in ours if ours[name] != of_rank_zero.get(name)]
        if other:
            raise InputError(
                f"Rank {ranks.rank} differs from rank 0 in {', '.join(other)}. "
                "Run the same command on every machine."
            )
    inputs |= {"vocabulary": vocabulary or None, "learning": Learning(**inputs["learning"])}
    return found or Opening(run, backend, Inputs(**inputs), Progress(**progress), decided)


def _common_settings(run: ResolvedRun) -> dict[str, str]:
    """Return the settings that all ranks must agree on: everything but budgets and paths."""
    config = run.config
    files = run.files.by_setting
    common = {}
    for setting in fields(config):
        value = getattr(config, setting.name)
        if setting.name in FILE_LISTS:
            value = [file.language for file in files[setting.name]]
        elif setting.name in FILES:
            value = setting.name in ("init", "pretrained_emb") and bool(value)
        if setting.metadata["group"] != "Budget":
            common[setting.name] = str(value)
    return common


def _check_same_settings(
    config: TrainConfig, backend: Registration, progress: Progress, folder: RunFolder
) -> None:
    now = recorded_settings(config, backend.unused_settings)
    if changed := changes(progress.made_with["settings"], now):
        raise InputError(
            f"{folder.path} holds a run with other settings: {changed}. Put them back "
            "to resume it, or give another --out to start a new one."
        )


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


def _restore_tokenizer(
    config: TrainConfig, backend: Registration, progress: Progress, folder: RunFolder
) -> None:
    """Copy a pretrained model's lost files from `--init`, if the run did not change them."""
    for name in folder.changed_files(progress.made_with):
        path = folder.path / name
        contents = b""
        if not path.exists():
            with suppress(InputError):
                contents = backend.starting_files(str(config.init)).get(name, b"")
        if path.exists() or zlib.crc32(contents) != progress.made_with["files"][name]:
            state = "has changed since the run began" if path.exists() else "is missing"
            raise InputError(
                f"{path} {state}. Restore the run's own, or give another --out to start a new one."
            )
        write_whole(path, contents)
        _log.warning(f"{path} was missing, and is restored from {config.init}.")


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
