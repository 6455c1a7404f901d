"""The backends by name. One is chosen before torch is imported, and its code loads later."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from scrimp.errors import InputError
from scrimp.memory._allocator import without_collecting
from scrimp.translation.config._config import TrainConfig
from scrimp.translation.config._config_file import HUGGING_FACE, NATIVE
from scrimp.translation.config._resolve import ResolvedRun, resolve
from scrimp.translation.run._folder import RunFolder
from scrimp.translation.run._parent import is_pretrained
from scrimp.translation.run._pretrained import Pretrained

if TYPE_CHECKING:
    from scrimp.translation.backends._protocols import Inference, Planner


class Implementation(NamedTuple):
    """A backend's entry points. Each takes the arguments of the native backend's."""

    planner: Callable[..., Planner]
    inference: Callable[..., Inference]
    export: Callable[..., str]  # returns a hint on how to use what it wrote


class Registration(NamedTuple):
    accepts: Callable[[TrainConfig], bool]  # whether a new run with these settings uses it
    learns_vocabulary: bool  # whether scrimp learns a SentencePiece model for it
    load: Callable[[], Implementation]


def _native() -> Implementation:
    from scrimp.translation.backends.native._ctranslate2 import export_ctranslate2
    from scrimp.translation.backends.native._inference import open_inference
    from scrimp.translation.backends.native._planning import NativePlanner

    return Implementation(NativePlanner, open_inference, export_ctranslate2)


def _hugging_face() -> Implementation:
    with without_collecting():
        from scrimp.translation.backends.huggingface._export import export
        from scrimp.translation.backends.huggingface._inference import PretrainedInference
        from scrimp.translation.backends.huggingface._planning import PretrainedPlanner

    return Implementation(PretrainedPlanner, PretrainedInference, export)


BACKENDS = {
    NATIVE: Registration(lambda _: True, True, _native),
    HUGGING_FACE: Registration(lambda config: is_pretrained(config.init), False, _hugging_face),
}


def backend_for(config: TrainConfig) -> str:
    """Return the name of the last registered backend that accepts a new run."""
    return next(name for name, each in reversed(BACKENDS.items()) if each.accepts(config))


def backend_of(folder: RunFolder) -> str:
    """Return the name of the backend that trained a saved run."""
    if (name := folder.backend_name()) not in BACKENDS:
        raise InputError(f"{folder.config} names an unknown backend, {name!r}. Upgrade scrimp.")
    return name


def open_model(folder: RunFolder, prefix: str | None = None) -> tuple[ResolvedRun, Implementation]:
    """Return the settings and the backend of a run, a Hugging Face folder or a model on the hub.

    A model that is not a run is given the settings of one that would start from it.
    """
    if folder.config.is_file():
        run, name = folder.read_trained_run(), backend_of(folder)
    else:
        Pretrained.find(folder.path)  # so that a wrong name is refused before torch is imported
        run, name = resolve(TrainConfig(init=folder.path)), HUGGING_FACE
    if prefix is not None and name == HUGGING_FACE:
        run = replace(run, config=replace(run.config, prefix=prefix))
    elif prefix:
        raise InputError(f"--prefix is for a Hugging Face model, which {folder.path} is not.")
    return run, BACKENDS[name].load()
