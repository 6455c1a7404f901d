"""Checks that a command has the same settings and data as the run that it would resume."""

from dataclasses import fields, replace
from typing import Any

from scrimp.errors import InputError
from scrimp.translation.config._config import FILE_LISTS, FILES, TrainConfig, flag
from scrimp.translation.config._resolve import ResolvedRun
from scrimp.translation.preprocess._inputs import Inputs
from scrimp.translation.run._folder import Progress, RunFolder

# Files are compared by their contents, and a preset by the sizes that it stands for.
_MAY_CHANGE = {*FILE_LISTS, *FILES, "encoding", "columns", "preset", "tensorboard"}
_MAY_CHANGE |= {s.name for s in fields(TrainConfig) if s.metadata["group"] in ("Budget", "Length")}


def check_same_settings(config: TrainConfig, folder: RunFolder) -> None:
    saved, config = _spelled_out(folder.read_run().config), _spelled_out(config)
    changed = [
        f"{flag(name)} was {getattr(saved, name)} and is now {getattr(config, name)}"
        for name in (setting.name for setting in fields(config))
        if name not in _MAY_CHANGE and getattr(saved, name) != getattr(config, name)
    ]
    if config.init and not saved.init:
        changed.append("--init was not given")
    if changed:
        raise InputError(
            f"{folder.path} holds a run with other settings: {'; '.join(changed)}. Put them back "
            "to resume it, or give another --out to start a new one."
        )


def _spelled_out(config: TrainConfig) -> TrainConfig:
    """Fill in implicit defaults, so that giving one explicitly does not count as a change."""
    defaults: dict[str, Any] = {"share_enc": config.n_enc_layers, "share_dec": config.n_dec_layers}
    defaults["lambda_xe_para"] = "1"
    return replace(config, **{n: v for n, v in defaults.items() if getattr(config, n) is None})


def check_same_data(
    run: ResolvedRun, inputs: Inputs, progress: Progress, folder: RunFolder
) -> None:
    config = run.config
    files: dict[str, list[Any]] = {
        name: [file.path for file in found] for name, found in run.files.by_setting.items()
    }
    files |= {"vocab": [config.vocab or folder.vocab], "pretrained_emb": [config.pretrained_emb]}
    for name, now in inputs.fingerprints.items():
        before = progress.fingerprints.get(name, [])
        if now == before:
            continue
        what = f"the number of files in {flag(name)}"
        if len(now) == len(before):
            marks = zip(files[name], now, before, strict=True)
            what = " and ".join(dict.fromkeys(str(file) for file, new, old in marks if new != old))
        raise InputError(
            f"Since the run in {folder.path} began, {what} changed. Restore {flag(name)} to "
            "resume it, or give another --out to start a new one."
        )
