"""What training and translating need from any tokenizer."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int32]


class Tokenizer(Protocol):
    """Turns cleaned lines into token ids and back."""

    end: int  # the id that ends every sentence
    blank: int  # the id that denoising puts in place of a hidden token

    def __len__(self) -> int: ...

    def side(self, language: str, *, target: bool) -> "Tokenizer":
        """Return the tokenizer for the sources, or the targets, in one language."""

    def encode_all(self, lines: Sequence[str], limit: int | None) -> list[list[int]]:
        """Return the first `limit` ids of each line, without special tokens."""

    def encode_parts(self, line: str, limit: int) -> Iterator[list[int]]:
        """Yield the ids of a line in parts of at most `limit`, without special tokens."""

    def add_special_tokens(self, ids: Sequence[int]) -> list[int]:
        """Return a sentence as the model takes it, with its end token and any language token."""

    def decode(self, ids: Sequence[int]) -> str: ...

    def subword(self, index: int) -> str: ...

    def banned_ids(self) -> list[int]:
        """Return the ids that a translation must not contain."""

    def word_starts(self) -> NDArray[np.bool_]:
        """Return whether each subword begins a word."""

    def files(self) -> dict[str, bytes]:
        """Return the files that the run folder keeps for this tokenizer, by name."""


def sentence(tokenizer: Tokenizer, ids: Sequence[int]) -> Ids:
    """Return `ids` with their special tokens, as an array."""
    return np.array(tokenizer.add_special_tokens(ids), np.int32)


def sides_of(tokenizer: Tokenizer, languages: Sequence[str]) -> list[Tokenizer]:
    """Return the tokenizers for a source and a target language, or for a target language alone."""
    sources = [tokenizer.side(language, target=False) for language in languages[:-1]]
    return [*sources, tokenizer.side(languages[-1], target=True)]
