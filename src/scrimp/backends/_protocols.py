"""What the translation task and the translator ask of a backend.

A backend takes whole batches, and alone decides how to split them between ranks and into
micro-batches. Every rank makes the same calls with the same arguments, and gets the same results.
"""

from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from scrimp.backends._inputs import Lexicons
from scrimp.data._corpus import Batch
from scrimp.planner._planner import Limits
from scrimp.runs._protocols import Learner, MemoryReport
from scrimp.search._settings import Scored, SearchSettings
from scrimp.text._sources import Direction
from scrimp.text._tokenizer import Ids, Tokenizer


class WeightedBatch(NamedTuple):
    """One objective's part of an update."""

    batch: Batch
    direction: Direction
    weight: float

    @property
    def target_tokens(self) -> int:
        return self.batch.target_tokens


class Backend(Protocol):
    """A model that has been fitted to a memory budget."""

    limits: Limits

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


class Trainable(Backend, Learner[WeightedBatch], Protocol):
    def loss(self, batch: Batch, direction: Direction) -> float:
        """Return the summed cross-entropy of the targets."""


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
