"""How a run opens. Only the leader reads the text and the folder; it tells the other ranks."""

from __future__ import annotations

from dataclasses import asdict, dataclass, fields, replace
from typing import TYPE_CHECKING, Any

from scrimp.errors import InputError, ScrimpError
from scrimp.text._sources import absolute_names
from scrimp.translation.config._config import (
    FILE_LISTS,
    FILES,
    TrainConfig,
    resolved,
    usual_defaults_in,
)
from scrimp.translation.config._naming import flag, text_files
from scrimp.translation.preprocess._inputs import (
    Inputs,
    Learning,
    examine,
)
from scrimp.translation.run._folder import Progress, RunFolder
from scrimp.translation.run._parent import parents_settings
from scrimp.translation.training._resuming import check_same_data, check_same_settings

if TYPE_CHECKING:
    from scrimp.distributed._group import Ranks


@dataclass(frozen=True)
class Opening:
    inputs: Inputs
    progress: Progress
    decided: dict[str, Any]  # settings that follow from files, which other machines may not have


def open_run(config: TrainConfig, folder: RunFolder | None) -> Opening:
    """Check the text, and the run in `folder` if there is one. This imports no torch."""
    decided = parents_settings(config)
    for name, files in text_files(config).items():
        if any(file.tabular for file in files):
            decided[name] = absolute_names(files)
    progress = folder.find_progress() if folder else None
    if folder and progress:
        decided |= usual_defaults_in(folder.read_config(), config)
    config = resolved(replace(config, **{n: v for n, v in decided.items() if n not in FILE_LISTS}))
    if folder is None or progress is None:
        inputs = examine(config)
        return Opening(inputs, Progress(fingerprints=inputs.fingerprints), decided)
    check_same_settings(config, folder)
    inputs = examine(config, folder.vocab)
    check_same_data(config, inputs, progress, folder)
    return Opening(inputs, progress, decided)


def broadcast_opening(
    config: TrainConfig, found: Opening | ScrimpError | None, ranks: Ranks
) -> tuple[TrainConfig, Opening]:
    """The resolved settings and what the leader `found`, or its failure, on every rank."""
    with ranks.together():
        if isinstance(found, ScrimpError):
            raise found
    vocabulary = ranks.broadcast_bytes((found and found.inputs.vocabulary) or b"")
    inputs, progress, decided = ranks.broadcast(
        found
        and [asdict(replace(found.inputs, vocabulary=None)), asdict(found.progress), found.decided]
    )
    with ranks.together():
        config = resolved(replace(config, **decided))
    ours = _common_settings(config)
    leaders = ranks.broadcast(ours)
    with ranks.together():
        if other := [flag(name) for name in ours if ours[name] != leaders.get(name)]:
            raise InputError(
                f"Rank {ranks.rank} differs from rank 0 in {', '.join(other)}. "
                "Run the same command on every machine."
            )
    inputs |= {"vocabulary": vocabulary or None, "learning": Learning(**inputs["learning"])}
    return config, found or Opening(Inputs(**inputs), Progress(**progress), decided)


def _common_settings(config: TrainConfig) -> dict[str, str]:
    """Budgets and paths may differ between machines. Nothing else may."""
    common, files = {}, text_files(config)
    for setting in fields(config):
        value = getattr(config, setting.name)
        if setting.name in FILE_LISTS:
            value = [file.language for file in files[setting.name]]
        elif setting.name in FILES:
            value = setting.name in ("init", "pretrained_emb") and bool(value)
        if setting.metadata["group"] != "Budget":
            common[setting.name] = str(value)
    return common
