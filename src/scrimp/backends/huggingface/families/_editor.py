"""What a family may ask for, to add tokens to its kind of tokenizer."""

from collections.abc import Iterable, Iterator
from typing import Any, Protocol

Numbered = dict[str, int]  # the id of each token
NewTokens = tuple[Numbered, Numbered]  # of the sources and of the targets


class Editor(Protocol):
    """`tokenizing/_editing.py` has the one kind, and describes each method."""

    codes: list[str]

    @property
    def tokenizer(self) -> Any: ...

    def sources(self) -> Iterator[str]: ...

    def targets(self) -> Iterator[str]: ...

    def extend_with_added_tokens(self) -> NewTokens: ...

    def extend_subwords(self, name: str, texts: Iterable[str]) -> list[str]: ...

    def extend_vocabulary(self, name: str, tokens: list[str], *, target: bool) -> Numbered: ...
