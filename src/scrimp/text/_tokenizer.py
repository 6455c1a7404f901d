"""What training and translating need from any tokenizer."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int32]

WORD_START = "▁"
ENCODE_CHARS = 4096  # tokenizers take over 100 bytes for each character of their input
WORD_STARTS = WORD_START, "Ġ"  # the second is byte-level BPE's space
_SENTENCE_ENDS = tuple(".!?…\u3002\uff01\uff1f")


class Tokenizer(Protocol):
    """Turns cleaned lines into token ids and back."""

    end: int  # the id that ends every sentence
    unknown: int  # the id of text that the vocabulary lacks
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

    def lacks(self, ids: Sequence[int]) -> bool:
        """Return whether these ids spell a character that the model has not learned."""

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


def stretches(line: str) -> Iterator[str]:
    """Yield a line in stretches that are short enough to encode. Each keeps its leading space."""
    start = 0
    while start < len(line):
        end = start + ENCODE_CHARS
        if end < len(line):
            space = line.rfind(" ", start + 1, end)
            if space > 0:
                end = space
        yield line[start:end]
        start = end


def in_parts(
    ids: Iterator[int], limit: int, subwords_of: Callable[[list[int]], list[str]]
) -> Iterator[list[int]]:
    """Yield `ids` in parts of at most `limit`.

    A long line is split after a sentence if one ends late enough, or else between words.
    """
    pending = list[int]()
    while True:
        pending += islice(ids, limit + 1 - len(pending))  # one more shows whether the line goes on
        if len(pending) <= limit:
            break
        split = _best_split(subwords_of(pending))
        yield pending[:split]
        pending = pending[split:]
    if pending:
        yield pending


def _best_split(subwords: list[str]) -> int:
    """Return the latest good place to split, past the first quarter so that no part is tiny."""
    splits = range(len(subwords) - 1, len(subwords) // 4, -1)
    between_words = [i for i in splits if subwords[i].startswith(WORD_STARTS)] or list(splits)
    after_stop = (i for i in between_words if subwords[i - 1].endswith(_SENTENCE_ENDS))
    return next(after_stop, between_words[0])
