"""What the training loop and the translator ask of a backend.

A backend takes whole batches, and alone decides how to split them between ranks and into
micro-batches. Every rank makes the same calls with the same arguments, and gets the same results.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from scrimp.checkpoint._saving import Saved
from scrimp.data._corpus import Batch
from scrimp.distributed._group import Ranks
from scrimp.memory._devices import Device
from scrimp.planner._planner import Limits
from scrimp.search._beam_search import Scored
from scrimp.search._settings import SearchSettings
from scrimp.text._sources import Direction
from scrimp.text._tokenizer import Ids, Tokenizer
from scrimp.translation.preprocess._texts import Lexicons


class Task(NamedTuple):
    """One objective's part of an update."""

    batch: Batch
    direction: Direction
    weight: float


class Update(NamedTuple):
    losses: list[float]  # each task's mean loss per target token
    gradient_norm: float  # before clipping; if it is not finite, the weights did not change


class MemoryReport(NamedTuple):
    budget_bytes: int
    predicted_peak_bytes: int
    parts: dict[str, list[int]]  # predicted and measured bytes, by name
    parameters: int
    precision: str
    offloads: bool


class Backend(Protocol):
    """A model that has been fitted to a memory budget."""

    limits: Limits
    device: Device
    ranks: Ranks

    @property
    def tokenizer(self) -> Tokenizer: ...

    def search(
        self,
        sources: list[Ids],
        direction: Direction,
        limits: list[int],
        settings: SearchSettings,
        banned: ArrayLike,
    ) -> list[list[Scored]]:
        """Return each source's best translations, no longer than its entry in `limits`."""

    def memory(self) -> MemoryReport: ...


class Inference(Backend, Protocol):
    """A backend that has loaded a saved model."""

    directions: list[Direction]
    takes_paragraphs: bool  # whether the training text had several sentences a line
    length_ratio: float  # target tokens for each source token, in the training text

    def direction(
        self, source: str | None, target: str | None, names: tuple[str, str]
    ) -> Direction:
        """Return the direction that is asked for. `names` are the caller's for the two."""

    def token_scores(
        self, sources: list[Ids], targets: list[list[int]], direction: Direction
    ) -> list[NDArray[np.float32]]:
        """Return the log-probability of each token of each target, which has no special tokens."""

    def make_room(self, settings: SearchSettings, text_bytes: int) -> None:
        """Plan for searches with `settings` and `text_bytes` of text, or raise `BudgetTooSmall`."""


class Trainable(Backend, Protocol):
    def update(self, tasks: Sequence[Task], step: int, lr: float) -> Update:
        """Take one optimizer step on the weighted sum of the tasks' mean losses."""

    def loss(self, batch: Batch, direction: Direction) -> float:
        """Return the summed cross-entropy of the targets."""

    def weights(self) -> list[Saved]:
        """Return the tensors of `model.safetensors`."""

    def state(self) -> list[Saved]:
        """Return the tensors of a checkpoint: weights, optimizer state and EMA."""

    def after_load(self, optimizer_steps: int) -> None:
        """Finish a resume, after a checkpoint was read into `state()`."""

    def ema_weights(self) -> AbstractContextManager[None]:
        """Use the EMA of the weights, if there is one, inside the block."""


class Planner(Protocol):
    """Decides whether a training run fits, before any memory is taken for its model."""

    def summary(self) -> dict[str, Any]:
        """Return what `scrimp plan --json` prints."""

    def require_fit(self) -> int:
        """Return the bytes planned for the runtime, or raise `BudgetTooSmall`."""

    @property
    def tokenizer(self) -> Tokenizer: ...

    def build(self, lexicons: Lexicons, *, resuming: bool) -> Trainable:
        """Allocate the model and its optimizer. Initialise the weights unless `resuming`."""
