"""What a backend says of itself before torch is imported."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from scrimp.errors import InputError
from scrimp.runs._folder import RunFolder
from scrimp.runs._record import flag
from scrimp.settings._config import TrainConfig
from scrimp.settings._resolve import ResolvedRun
from scrimp.settings._saved import Wishes
from scrimp.settings._text_files import TextFiles

if TYPE_CHECKING:
    import torch

    from scrimp.backends._protocols import Inference, Planner
    from scrimp.backends.compiled._model import SavedTransformer


# The tasks, of which each backend learns one.
TRANSLATION = "translation"
CHAT = "chat"


class Implementation(NamedTuple):
    """A backend's entry points. Each takes the arguments of the native backend's."""

    planner: Callable[..., Planner] | None  # for the task of translation
    inference: Callable[..., Inference]
    export: Callable[..., str]  # returns a hint on how to use what it wrote
    kernels: Callable[[torch.device], list[str]]  # the builds that can train here, fastest first


class Registration(Protocol):
    """A backend's defaults, recorded settings and description.

    Attributes:
        name: What config.toml calls it.
        task: What it learns.
        learns_vocabulary: Whether scrimp learns a SentencePiece model for it.
        is_pretrained: Whether its models know things before training. They are scored at the
            start, and may have more languages than their run.
        unused_settings: Those that its runs neither write nor record.
        file_names: All the small files that it may keep in a run folder.
        editable_files: Those of them that do not change what was learned.
        unknown_tokens_advice: The way out if the vocabulary cannot spell the text.
    """

    name: str
    task: str
    learns_vocabulary: bool
    is_pretrained: bool
    unused_settings: frozenset[str]
    file_names: tuple[str, ...]
    editable_files: frozenset[str]
    unknown_tokens_advice: str

    def accepts(self, config: TrainConfig) -> bool:
        """Return whether a new run with these settings uses it, unless its parent is a run."""

    def inherited_settings(
        self, config: TrainConfig, parent: RunFolder, files: TextFiles | None
    ) -> dict[str, Any]:
        """Return the settings that follow from starting with `parent`, or refuse a clash."""

    def starting_files(self, config: TrainConfig) -> dict[str, bytes]:
        """Return the small files that a new run would keep, if `--init` alone says."""

    def read_run(self, folder: RunFolder) -> ResolvedRun: ...

    def as_a_run(self, folder: RunFolder) -> ResolvedRun:
        """Return the settings of a run that would start from a model that is no run."""

    def for_inference(self, run: ResolvedRun, folder: RunFolder, wishes: Wishes) -> ResolvedRun:
        """Return the settings to use the model with, or refuse a wish that is not for it."""

    def without_torch(
        self, run: ResolvedRun, folder: RunFolder, device: str
    ) -> SavedTransformer | None:
        """Return the model for the compiled search, if that alone can run it on `device`."""

    def describe(self, run: ResolvedRun) -> str:
        """Name the model in a few words."""

    def load(self) -> Implementation:
        """Import the backend's code, and so torch."""


def with_wished_prefix(run: ResolvedRun, folder: RunFolder, wishes: Wishes) -> ResolvedRun:
    """The `for_inference` of a model that takes a prefix, and is no language model."""
    for name in wishes.given().keys() - {"prefix"}:
        raise InputError(f"{flag(name)} is for a language model, which {folder.path} is not.")
    return replace(run, config=replace(run.config, **wishes.given()))
