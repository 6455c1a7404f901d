"""Giving text in capitals or Title Case the case that a model has seen most."""

import math
from functools import lru_cache
from itertools import product

import regex

from scrimp.text._tokenizer import Tokenizer
from scrimp.text.documents._protected import Span, between, rewritten
from scrimp.text.tabular._languages import short_code

# A letter beside a digit or a sign such as % is part of something that is not a word.
_WORD = regex.compile(
    r"(?<![\w%$@#&\\=~^|]|\w[.:])\p{L}[\p{L}\p{M}]*+(?:['\u2019]\p{L}+)?(?![\w@\\=|]|[.:]\w)"
)
_LOWER_WORD = regex.compile(r"(?<![\w'\u2019-])\p{Ll}\p{L}{4}")  # no title leaves so long a one
_LONGEST_ABBREVIATION = 3  # capitals
_TITLE_SHARE = 0.6  # of the words after the first, as a title leaves short words in lower case
_UNKNOWN_COST = 20.0  # in nats, far above that of any token that is known
_RANK_OFFSET = 10  # so that the first tokens are not nearly free
# Each is a share of the cost of the text as it stands.
_CLEARLY_BETTER = 0.95
_FAR_BETTER = 0.75
_CACHED_WORDS = 2**12
_MOST_SHARP = 3  # double s in one word
_CAPITALISE_NOUNS = ("de", "lb")
_LONGEST_FUNCTION_WORD = 3
_NOUN_ODDS = 2.0  # in nats


def in_capitals(text: str) -> bool:
    """A short word alone is more likely an abbreviation. Some writers leave ß as it is."""
    return text.replace("ß", "").isupper() and sum(map(str.isupper, text)) > _LONGEST_ABBREVIATION


def _in_title_case(text: str) -> bool:
    if _LOWER_WORD.search(text):
        return False
    later_words = _WORD.findall(text)[1:]
    capitalised = sum(word[0].isupper() for word in later_words)
    return bool(later_words) and capitalised >= _TITLE_SHARE * len(later_words)


class Truecaser:
    """Chooses each word's case by its tokens, which are numbered from the commonest on.

    So names and German nouns get their capital, and a model trained on capitals keeps them.
    """

    def __init__(self, tokenizer: Tokenizer, language: str) -> None:
        self._tokenizer = tokenizer
        self._capitalises_nouns = short_code(language) in _CAPITALISE_NOUNS
        self._cost = lru_cache(_CACHED_WORDS)(self._cost_of)

    def __call__(self, text: str, spans: list[Span]) -> tuple[str, list[Span]] | None:
        """Return the normal form and its spans, or None if `text` should stay."""
        prose = " ".join(between(text, spans))
        shouts = in_capitals(prose)
        if not shouts and not _in_title_case(prose):
            return None
        words = _WORD.findall(prose)
        normal = [min(_forms(word, shouts=shouts), key=self._cost_in_a_sentence) for word in words]
        margin = _CLEARLY_BETTER if shouts else 1
        if sum(map(self._cost, normal)) >= margin * sum(map(self._cost, words)):
            return None
        if self._knows(normal[0].capitalize()):
            normal[0] = words[0][0] + normal[0][1:]
        chosen = iter(normal)
        return rewritten(text, spans, lambda part: _WORD.sub(lambda _: next(chosen), part))

    def is_one_word(self, first: str, second: str) -> bool:
        """Return whether the model knows the two far better as one word than as two."""
        if min(len(first), len(second)) > 2:  # file_name is a name, though filename is a word
            return False
        return self._cost(first + second) < _FAR_BETTER * (self._cost(first) + self._cost(second))

    def _cost_in_a_sentence(self, word: str) -> float:
        """Two languages may share a vocabulary, so a token's rank alone favours "hand" over "Hand".

        Where nouns have capitals, a long word is likely to be one, and a short word is not.
        """
        cost = self._cost(word)
        if not self._capitalises_nouns or not word.istitle():
            return cost
        if len(word) > _LONGEST_FUNCTION_WORD:
            return cost - _NOUN_ODDS
        return cost + _NOUN_ODDS

    def _knows(self, word: str) -> bool:
        return not self._tokenizer.lacks(self._tokenizer.encode_all([f" {word}"], None)[0])

    def _cost_of(self, word: str) -> float:
        """Estimate the negative log-probability. By Zipf's law, it is the log of the rank."""
        (ids,) = self._tokenizer.encode_all([f" {word}"], None)
        return sum(map(self._token_cost, ids))

    def _token_cost(self, token: int) -> float:
        if self._tokenizer.lacks([token]):
            return _UNKNOWN_COST
        return math.log(token + _RANK_OFFSET)


def _forms(word: str, *, shouts: bool) -> list[str]:
    if not shouts:  # in a title, other capitals than the first are the word's own, as in US
        is_titled = word[1:] == word[1:].lower()
        return [word.lower(), word] if is_titled else [word]
    forms = []
    for lower in _lower_forms(word):
        forms += [lower, lower.capitalize()]
    return [*forms, word]


def _lower_forms(word: str) -> list[str]:
    """Capitals spell ß as SS, and Turkish has two letters for I."""
    first, *rest = word.replace("İ", "i").lower().split("ss", _MOST_SHARP)
    forms = []
    for doubles in product(("ss", "ß"), repeat=len(rest)):
        forms.append(first + "".join(map(str.__add__, doubles, rest)))
    if "I" in word:
        forms.append(word.replace("I", "\u0131").replace("İ", "i").lower())
    return forms
