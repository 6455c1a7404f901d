"""Looking at a sentence's translation for what its source rules out."""

from collections import Counter
from collections.abc import Iterator

import regex

from scrimp.text._sources import Direction
from scrimp.text.documents import _reasons
from scrimp.text.documents._enclosing import surroundings
from scrimp.text.documents._glossary import has_term
from scrimp.text.documents._numbers import adds_a_number, keeps_numbers
from scrimp.text.documents._patterns import SLASHED, UNSPACED
from scrimp.text.documents._protected import Patterns, Span, between, protected

SYNTAX = "%{}<>"  # a stray one of these breaks a format string or markup
_UNSPACED = regex.compile(UNSPACED)
_LETTER = regex.compile(r"\p{L}")
_LOWER_WORD = regex.compile(r"(?<!\S)\p{Ll}+(?=[\s.,:!?]|$)")
_DIGIT = regex.compile(r"\d")
# A translation's length is doubted outside these multiples of its source's. The length of a short
# text varies too much to judge, so it is never too short, and it has some characters to spare.
_SHORTEST_RATIO = 0.4
_LONGEST_RATIO = 2
_SHORT_SOURCE = 40
_SPARE_CHARS = 15


def keeps_spans(
    source: str, spans: list[Span], translation: str, direction: Direction, protect: Patterns
) -> bool:
    """Return whether the model has kept all of a sentence's protected text by itself."""
    terms = Counter(span.text for span in spans if span.kind == "term")
    if not all(has_term(translation, term, count) for term, count in terms.items()):
        return False
    ours = protected(source, protect) if terms else spans
    literals = {span.text for span in ours if span.kind == "literal"}
    theirs = [
        span
        for span in protected(translation, [*protect, *_counts_in(spans)])
        if span.kind != "literal" or span.text in literals
    ]
    if _exact(ours) != _exact(theirs):
        return False
    if not surroundings(source, ours) <= surroundings(translation, theirs):
        return False
    our_prose = _with_numbers(source, ours)
    their_prose = _with_numbers(translation, theirs)
    has_stray_syntax = any(sign in their_prose and sign not in our_prose for sign in SYNTAX)
    if has_stray_syntax and any(span.is_markup for span in ours):
        return False
    return not _DIGIT.search(our_prose) or keeps_numbers(our_prose, their_prose, direction)


def faults(source: str, translation: str, language: str, length_ratio: float) -> Iterator[str]:
    """Yield what is wrong with the model's output for `source`, which is in `language`."""
    spans = protected(translation)
    markup = [span for span in spans if span.is_markup]
    if not any(map(_LETTER.search, between(translation, markup))):
        yield _reasons.NO_LETTER
    if translation == source and len(_LOWER_WORD.findall(source)) > 1:  # names often stay
        yield _reasons.UNCHANGED
    if adds_a_number(source, translation, language):
        yield _reasons.ADDED_NUMBER
    if any(span.text not in source for span in markup):
        yield _reasons.ADDED_CODE
    if "/" in source and any(each not in translation for each in SLASHED.findall(source)):
        yield _reasons.MAYBE_A_PATH
    given = _size(source)
    found = _size(translation)
    if given > _SHORT_SOURCE and found < _SHORTEST_RATIO * given * min(1, length_ratio):
        yield _reasons.SHORT
    if found > _LONGEST_RATIO * given * max(1, length_ratio) + _SPARE_CHARS:
        yield _reasons.LONG


def _counts_in(spans: list[Span]) -> Patterns:
    """Only the source's own line shows that a # stands for a count."""
    has_count = any(span.text == "#" for span in spans)
    return [regex.compile(r"#(?!\w)")] if has_count else []


def _exact(spans: list[Span]) -> tuple[Counter[str], list[str]]:
    """Return the texts that must come out unchanged, and those that must also keep their order."""
    kept = [span for span in spans if span.kind != "number"]
    return Counter(span.text for span in kept), [s.text for s in kept if s.keeps_its_order]


def _with_numbers(text: str, spans: list[Span]) -> str:
    return " ".join(between(text, [span for span in spans if span.kind != "number"]))


def _size(text: str) -> int:
    """Count the characters, and more for those of scripts in which one is a whole syllable."""
    if text.isascii():
        return len(text)
    return len(text) + 2 * len(_UNSPACED.findall(text))
