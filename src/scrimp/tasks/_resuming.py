"""What every task does with a run folder and its ranks. This module does not import torch."""

from __future__ import annotations

import logging
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields
from typing import TYPE_CHECKING

from scrimp.backends._registration import Registration
from scrimp.backends._registry import backend_of
from scrimp.errors import InputError
from scrimp.runs._folder import RunFolder
from scrimp.runs._progress import Progress
from scrimp.runs._record import Record, changes, flag, record_of
from scrimp.settings._config import FILE_LISTS, FILES, TrainConfig
from scrimp.settings._config_file import to_toml
from scrimp.settings._resolve import ResolvedRun
from scrimp.settings._saved import recorded_settings
from scrimp.utils._files import write_whole

if TYPE_CHECKING:
    from scrimp.distributed._group import Ranks

_log = logging.getLogger("scrimp")


def record(run: ResolvedRun, backend: Registration, files: Mapping[str, bytes]) -> Record:
    fixed = {name: files[name] for name in files.keys() - backend.editable_files}
    return record_of(recorded_settings(run.config, backend.unused_settings), fixed)


def begin(
    folder: RunFolder,
    run: ResolvedRun,
    backend: Registration,
    files: dict[str, bytes],
    progress: Progress,
) -> None:
    settings = to_toml(run.config, run.files, backend.name, backend.unused_settings)
    stale = backend_of(folder).file_names if folder.is_ours() else ()
    folder.begin(settings, files, progress, stale)


def check_ranks_agree(run: ResolvedRun, ranks: Ranks) -> None:
    ours = _common_settings(run)
    of_rank_zero = ranks.broadcast(ours)
    with ranks.together():
        other = [flag(name) for name in ours if ours[name] != of_rank_zero.get(name)]
        if other:
            raise InputError(
                f"Rank {ranks.rank} differs from rank 0 in {', '.join(other)}. "
                "Run the same command on every machine."
            )


def check_same_settings(
    config: TrainConfig, backend: Registration, progress: Progress, folder: RunFolder
) -> None:
    now = recorded_settings(config, backend.unused_settings)
    if changed := changes(progress.made_with["settings"], now):
        raise InputError(
            f"{folder.path} holds a run with other settings: {changed}. Put them back "
            "to resume it, or give another --out to start a new one."
        )


def restore_small_files(
    config: TrainConfig, backend: Registration, progress: Progress, folder: RunFolder
) -> None:
    """Copy a pretrained model's lost files from `--init`, if the run did not change them."""
    for name in folder.changed_files(progress.made_with):
        path = folder.path / name
        contents = b""
        if not path.exists():
            with suppress(InputError):
                contents = backend.starting_files(config).get(name, b"")
        if path.exists() or zlib.crc32(contents) != progress.made_with["files"][name]:
            state = "has changed since the run began" if path.exists() else "is missing"
            raise InputError(
                f"{path} {state}. Restore the run's own, or give another --out to start a new one."
            )
        write_whole(path, contents)
        _log.warning(f"{path} was missing, and is restored from {config.init}.")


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
