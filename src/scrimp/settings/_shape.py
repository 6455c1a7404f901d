"""The settings that a starting model fixes."""

from typing import Any

from scrimp.errors import InputError
from scrimp.runs._record import flag
from scrimp.settings._config import PRESET_FIELDS, TrainConfig, sizes

SHAPE = "arch", "tokens", "vocab_size", *PRESET_FIELDS


def require_shape(config: TrainConfig, shape: dict[str, Any], parent: str) -> None:
    """Refuse any flag that asks for another `shape` than that of `parent`."""
    for name, theirs in shape.items():
        asked = getattr(config, name)
        origin = ""
        if asked is None and config.preset and name in PRESET_FIELDS:
            asked = sizes(config)[name]
            origin = f" by --preset {config.preset}"
        if asked is not None and asked != theirs:
            raise InputError(
                f"{flag(name)} is {asked}{origin}, but {parent} has {theirs}. "
                "Drop the flags for the model's shape, which --init brings."
            )
