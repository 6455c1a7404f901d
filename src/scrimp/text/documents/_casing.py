"""Giving text in capitals or Title Case the case that a model has seen most."""

import math
from functools import lru_cache

import regex

from scrimp.text._tokenizer import Tokenizer
from scrimp.text.documents._protected import Span, between

_WORD = regex.compile(r"\p{L}[\p{L}\p{M}]*(?:['\u2019]\p{L}+)?")
_LOWER_WORD = regex.compile(r"(?<![\w'\u2019-])\p{Ll}\p{L}{4}")  # no title leaves so long a one
_UNKNOWN_COST = 20.0
_CLEARLY_BETTER = 0.95


def in_capitals(text: str) -> bool:
    """A short word alone is more likely an abbreviation."""
    return text.isupper() and sum(map(str.isupper, text)) > 3


def _in_title_case(text: str) -> bool:
    if _LOWER_WORD.search(text):
        return False
    starts = [word[0] for word in _WORD.findall(text)]
    return len(starts) > 1 and sum(map(str.isupper, starts[1:])) >= 0.6 * len(starts[1:])


class Truecaser:
    """Chooses each word's case by its tokens, which are numbered from the commonest on.

    So names and German nouns get their capital, and a model trained on capitals keeps them.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._cost = lru_cache(2**12)(self._cost_of)

    def __call__(self, text: str, spans: list[Span]) -> str | None:
        """Return the normal form, which has the same length, or None if `text` should stay."""
        parts = list(between(text, spans))
        if not in_capitals(prose := " ".join(parts)) and not _in_title_case(prose):
            return None
        words = _WORD.findall(prose)
        normal = [min(_forms(word), key=self._cost) for word in words]
        margin = _CLEARLY_BETTER if prose.isupper() else 1
        if sum(map(self._cost, normal)) >= margin * sum(map(self._cost, words)):
            return None
        if self._knows(normal[0].capitalize()):
            normal[0] = words[0][0] + normal[0][1:]
        chosen = iter(normal)
        parts = [_WORD.sub(lambda _: next(chosen), part) for part in parts]
        kept = [text[span.start : span.end] for span in spans]
        return "".join(part + span for part, span in zip(parts, [*kept, ""], strict=True))

    def _knows(self, word: str) -> bool:
        return not self._tokenizer.lacks(self._tokenizer.encode_all([f" {word}"], None)[0])

    def _cost_of(self, word: str) -> float:
        """Estimate the negative log-probability. By Zipf's law, it is the log of the rank."""
        (ids,) = self._tokenizer.encode_all([f" {word}"], None)
        lacks = self._tokenizer.lacks
        return sum(_UNKNOWN_COST if lacks([token]) else math.log(token + 10) for token in ids)


def _forms(word: str) -> list[str]:
    return [form for form in (word.lower(), word.capitalize(), word) if len(form) == len(word)]
