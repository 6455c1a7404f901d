"""Reading the settings of a saved run, and choosing those that its weights record."""

from collections.abc import Collection
from dataclasses import fields
from typing import Any, NamedTuple

from scrimp.errors import InputError
from scrimp.runs._folder import RunFolder
from scrimp.settings._config import FILE_LISTS, FILES, TrainConfig, settings_in
from scrimp.settings._config_file import config_from, read_header
from scrimp.settings._resolve import ResolvedRun, resolve
from scrimp.settings._text_files import TextFiles

# Files are compared by their contents, and a preset by the sizes that it stands for.
_MAY_CHANGE = {
    *FILE_LISTS,
    *FILES,
    *settings_in("Budget", "Length"),
    *("encoding", "columns", "header", "preset", "tensorboard"),
}


def read_run(folder: RunFolder) -> ResolvedRun:
    """Return the settings of a run that was trained on pairs, with its languages."""
    config = read_config(folder)
    return resolve(config, TextFiles(config, read_header(folder.config).rules))


def read_config(folder: RunFolder) -> TrainConfig:
    if not folder.config.is_file():
        raise InputError(
            f"{folder.path} is not a run folder: it has no config.toml. "
            "Give the folder that was --out in scrimp train."
        )
    return config_from(folder.config, {})


def recorded_settings(config: TrainConfig, unused: Collection[str] = ()) -> dict[str, Any]:
    """Return the settings that decide what a run learns, but for those its backend leaves `unused`.

    Implicit defaults are filled in, so that giving one explicitly does not count as a change.
    """
    defaults: dict[str, Any] = {
        "share_enc": config.n_enc_layers,
        "share_dec": config.n_dec_layers,
        "lambda_xe_para": "1",
        "holdout": 0,
        "prefix": "",
    }
    recorded = {}
    for setting in fields(config):
        name = setting.name
        if name not in _MAY_CHANGE and name not in unused:
            value = getattr(config, name)
            recorded[name] = defaults.get(name) if value is None else value
    return recorded


class Wishes(NamedTuple):
    """Settings that a command may give in place of a run's own. None keeps the run's."""

    prefix: str | None = None
    prompt: str | None = None
    system: str | None = None
    template: bool | None = None

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value is not None}
