"""The settings that decide what a run learns, as its weights and checkpoints record them."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from scrimp.translation.config._config import FILE_LISTS, FILES, TrainConfig, flag, settings_in
from scrimp.translation.config._config_file import HUGGING_FACE, NOT_FOR_PRETRAINED

# Files are compared by their contents, and a preset by the sizes that it stands for.
_MAY_CHANGE = {*FILE_LISTS, *FILES, "encoding", "columns", "header", "preset", "tensorboard"}
_MAY_CHANGE |= {*settings_in("Budget", "Length")}


def recorded_settings(config: TrainConfig, backend: str) -> dict[str, Any]:
    """Fill in implicit defaults too, so that giving one explicitly does not count as a change."""
    defaults: dict[str, Any] = {"share_enc": config.n_enc_layers, "share_dec": config.n_dec_layers}
    defaults |= {"lambda_xe_para": "1", "holdout": 0, "prefix": ""}
    left_out = _MAY_CHANGE | (NOT_FOR_PRETRAINED if backend == HUGGING_FACE else set())
    values = {s.name: getattr(config, s.name) for s in fields(config) if s.name not in left_out}
    return {name: defaults.get(name) if value is None else value for name, value in values.items()}


def changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """Describe the differences, if any. A setting that is newer than `before` has none."""
    changed = (name for name in now if name in before and before[name] != now[name])
    return "; ".join(f"{flag(n)} was {before[n]} and is now {now[n]}" for n in changed)
