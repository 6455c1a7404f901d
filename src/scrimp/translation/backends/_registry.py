"""The backends by name. One is chosen before torch is imported, and its code loads later."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from scrimp.errors import InputError
from scrimp.translation.config._config import TrainConfig
from scrimp.translation.config._config_file import NATIVE
from scrimp.translation.run._folder import RunFolder

if TYPE_CHECKING:
    from scrimp.translation.backends._protocols import Inference, Planner


class Implementation(NamedTuple):
    """A backend's entry points. Each takes the arguments of the native backend's."""

    planner: Callable[..., Planner]
    inference: Callable[..., Inference]
    export: Callable[..., None]


class Registration(NamedTuple):
    accepts: Callable[[TrainConfig], bool]  # whether a new run with these settings uses it
    learns_vocabulary: bool  # whether scrimp learns a SentencePiece model for it
    load: Callable[[], Implementation]


def _native() -> Implementation:
    from scrimp.translation.backends.native._ctranslate2 import export_ctranslate2
    from scrimp.translation.backends.native._inference import NativeInference
    from scrimp.translation.backends.native._planning import NativePlanner

    return Implementation(NativePlanner, NativeInference, export_ctranslate2)


BACKENDS = {NATIVE: Registration(lambda _: True, True, _native)}


def backend_for(config: TrainConfig) -> str:
    """Return the name of the last registered backend that accepts a new run."""
    return next(name for name, each in reversed(BACKENDS.items()) if each.accepts(config))


def backend_of(folder: RunFolder) -> str:
    """Return the name of the backend that trained a saved run."""
    if (name := folder.backend_name()) not in BACKENDS:
        raise InputError(f"{folder.config} names an unknown backend, {name!r}. Upgrade scrimp.")
    return name
