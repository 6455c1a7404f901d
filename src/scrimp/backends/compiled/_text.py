"""How a model's sentences are made, for each kind of vocabulary."""

from collections.abc import Sequence
from typing import Protocol

from scrimp.models.transformer._compiled_search import Framing
from scrimp.planner._planner import Limits
from scrimp.settings._directions import pick_direction
from scrimp.text._sources import Direction
from scrimp.text._tokenizer import Ids, Tokenizer
from scrimp.text._vocabulary import Vocabulary


class Text(Protocol):
    directions: list[Direction]
    limits: Limits
    added_tokens: int  # the most that a source has beyond `limits.searched`

    @property
    def tokenizer(self) -> Tokenizer: ...

    def direction(
        self, source: str | None, target: str | None, names: tuple[str, str]
    ) -> Direction: ...

    def tagged(self, sources: Sequence[Ids], direction: Direction) -> Sequence[Ids]:
        """Return the sources as the model takes them."""

    def framing(self, direction: Direction, beam: int) -> Framing: ...


class OwnText:
    """The `Text` of scrimp's own models."""

    added_tokens = 0

    def __init__(self, vocabulary: Vocabulary, directions: list[Direction], limits: Limits) -> None:
        self.tokenizer = vocabulary
        self.directions = directions
        self.limits = limits

    def direction(
        self, source: str | None, target: str | None, names: tuple[str, str]
    ) -> Direction:
        return pick_direction(self.directions, source, target, names)

    def tagged(self, sources: Sequence[Ids], direction: Direction) -> Sequence[Ids]:
        return sources

    def framing(self, direction: Direction, beam: int) -> Framing:
        return Framing([self.tokenizer.end], self.tokenizer.end)
