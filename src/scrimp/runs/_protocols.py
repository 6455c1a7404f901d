"""What the loop asks of a task, and of the model that learns it.

Every rank makes the same calls with the same arguments, and gets the same results.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

from scrimp.runs._progress import Scores

if TYPE_CHECKING:  # translating may need no torch
    from scrimp.checkpoint._saving import Saved
    from scrimp.distributed._group import Ranks
    from scrimp.memory._devices import Device

Stop = Callable[[], bool]  # whether the user has asked the run to stop


class Weighted(Protocol):
    """One objective's batch. The loop only logs it, so the rest is between task and learner."""

    @property
    def weight(self) -> float: ...

    @property
    def target_tokens(self) -> int: ...


_Made = TypeVar("_Made", bound=Weighted, covariant=True)
_Taken = TypeVar("_Taken", bound=Weighted, contravariant=True)


class Update(NamedTuple):
    losses: list[float]  # each batch's mean loss per target token
    gradient_norm: float  # before clipping; if it is not finite, the weights did not change
    written_bytes: int = 0  # that offloading wrote to a disk


class MemoryReport(NamedTuple):
    budget_bytes: int
    predicted_peak_bytes: int
    parts: dict[str, list[int]]  # predicted and measured bytes, by name
    parameters: int
    precision: str
    offloads: bool


class Task(Protocol[_Made]):
    """What is learned: the batches of each update, and how good the result is."""

    @property
    def per_epoch(self) -> int:
        """The number of updates in one pass over the data."""

    @property
    def can_validate(self) -> bool: ...

    def batches(self, first_step: int) -> AbstractContextManager[Iterator[Mapping[str, _Made]]]:
        """Yield an iterator over each update's batches by name. They follow from the step alone."""

    def validate(self, stop: Stop) -> Scores | None:
        """Score the current weights, or return None if asked to stop."""

    def merit(self, scores: Scores) -> tuple[float, ...]:
        """Return the key by which the best weights are picked. Greater is better."""

    def caveats(self) -> Scores:
        """Return the marks that every score of this run carries."""

    def samples(self) -> list[list[str]]:
        """Return outputs of the current weights, as [kind, input, output, reference]."""

    def model_metadata(self) -> dict[str, Any]:
        """Return what the saved model should know of the data that it was trained on."""


class Learner(Protocol[_Taken]):
    """A model with its optimizer, fitted to a budget."""

    device: Device
    ranks: Ranks

    def update(self, batches: Sequence[_Taken], step: int, lr: float) -> Update:
        """Take one optimizer step on the weighted sum of the batches' mean losses."""

    def weights(self) -> list[Saved]:
        """Return the tensors of `model.safetensors`."""

    def state(self) -> list[Saved]:
        """Return the tensors of a checkpoint: weights, optimizer state and EMA."""

    def after_load(self, optimizer_steps: int) -> None:
        """Finish a resume, after a checkpoint was read into `state()`."""

    def ema_weights(self) -> AbstractContextManager[None]:
        """Use the EMA of the weights, if there is one, inside the block."""

    def memory(self) -> MemoryReport: ...
