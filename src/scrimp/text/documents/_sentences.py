"""Dividing a line into sentences, and the text between them that is copied as it is."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import regex
import sentencex

from scrimp.text.documents._protected import Span, between, partners, protected
from scrimp.text.tabular._languages import CODES

# A line break ends a sentence, unless the text merely goes on in the next line.
_BREAK = regex.compile(r"\n(?![ \t]{0,80}\p{Ll})")
_TEXT = regex.compile(r"(?:[-*•\u2013\u2014]\s{1,80}(?=\S))?(\S(?:.*\S)?)", regex.DOTALL)
_LETTER = regex.compile(r"\p{L}")
_CHOICE = regex.compile(r"\{\s*\w+\s*,\s*(?:plural|select|selectordinal)\s*,\s*(?:offset:\d+)?")
_BRANCH = regex.compile(r"\s*=?\w+\s*\{")
_BRACE, _CHOICE_END = regex.compile("[{}]"), regex.compile(r"\s*\}?")
_AT_ONCE = 2**14  # characters


class Sentence(NamedTuple):
    start: int  # in its line
    text: str
    spans: list[Span]  # counted from its own start
    is_cut: bool = False  # whether it is part of a sentence that is too long


def sentences(line: str, language: str, longest: int, *, split: bool = True) -> Iterator[Sentence]:
    """Yield the parts of a line to translate. Each has a letter, and about `longest` at most."""
    parts = (
        (*bounds, c) for a, b, c in _messages(line) for bounds in _stretches(line, a, b, language)
    )
    for start, end, in_choice in parts:
        text = line[start:end]
        spans = protected(text)
        if in_choice:  # where # stands for the count
            free = _masked(text, spans)
            spans = sorted(
                spans + [Span(*m.span(), "placeholder", "#") for m in regex.finditer("#", free)]
            )
        masked, starts = _masked(text, spans), [span.start for span in spans]
        pairs, done = partners(spans), 0
        for first, last, is_cut in _bounds(masked, language, longest, split):
            inside = range(bisect_left(starts, first), bisect_left(starts, last))
            # A tag stays with the sentence if its partner is in it.
            for other in (pairs[index] for index in inside if index in pairs):
                span = spans[other]
                if done <= span.start < first and not masked[span.start : first].strip():
                    first = span.start
                elif span.end > last and not masked[last : span.end].strip():
                    last = span.end
            own = spans[bisect_left(starts, first) : bisect_left(starts, last)]
            own = [span._replace(start=span.start - first, end=span.end - first) for span in own]
            if any(map(_LETTER.search, between(text[first:last], own))):
                yield Sentence(start + first, text[first:last], own, is_cut)
            done = last


def count_sentences(line: str, language: str) -> int:
    return len(sentencex.segment(_code(language), line[:_AT_ONCE]))


def _stretches(line: str, start: int, end: int, language: str) -> Iterator[tuple[int, int]]:
    """Divide a very long text, between sentences if possible, to hold few spans at once."""
    while end - start > _AT_ONCE:
        text = line[start : start + _AT_ONCE]
        spans, last = protected(text), _AT_ONCE * 3 // 4
        masked = _masked(text, spans)[:last]
        stop = max([0, *_sentence_ends(masked, language)[:-1]]) or masked.rfind(" ") + 1 or last
        stop = next((span.end for span in spans if span.start < stop < span.end), stop)
        yield start, (start := start + stop)
    yield start, end


def _masked(text: str, spans: list[Span]) -> str:
    """Hide what could pass for a sentence's end. A tag becomes spaces, and all else a word."""
    if not spans:
        return text
    masks = [
        (" " if s.kind == "tag" else "0" if s.kind == "number" else "X") * len(s.text)
        for s in spans
    ]
    return "".join(
        part + mask for part, mask in zip(between(text, spans), [*masks, ""], strict=True)
    )


def _bounds(
    masked: str, language: str, longest: int, split: bool
) -> Iterator[tuple[int, int, bool]]:
    ends = _sentence_ends(masked, language) if split else [len(masked)]
    for start, end in pairwise([0, *ends]):
        is_cut = end - start > longest
        while start < end:
            if found := _TEXT.search(masked, start, stop := _cut(masked, start, end, longest)):
                yield *found.span(1), is_cut
            start = stop


def _cut(masked: str, start: int, end: int, longest: int) -> int:
    """Return where to stop: at a space if there is one, and never inside a protected span."""
    if end - start <= longest:
        return end
    if (space := masked.rfind(" ", start + longest // 2, start + longest)) > 0:
        return space
    stop = start + longest
    while stop < end and masked[stop] == masked[stop - 1] in "X0" and stop - start < 4 * longest:
        stop += 1
    return stop


def _sentence_ends(masked: str, language: str) -> list[int]:
    found = sentencex.get_sentence_boundaries(_code(language), masked.replace("\n", " "))
    breaks = (each.end() for each in _BREAK.finditer(masked))
    return sorted({len(masked), *breaks, *(each["end_index"] for each in found[:-1])})


def _code(language: str) -> str:
    first = language.lower().replace("_", "-").partition("-")[0]
    return CODES.get(first, first)


def _messages(line: str) -> Iterator[tuple[int, int, bool]]:
    """Yield the texts around and inside ICU's plural and select choices, without their syntax."""
    if "{" not in line or not _CHOICE.search(line):
        yield 0, len(line), False
        return
    start = at = branches = 0
    opened: list[bool] = []  # for each open brace, whether it began a branch
    while found := _BRACE.search(line, at):
        at, syntax, in_choice = found.end(), None, branches > 0
        if found[0] == "{":
            choice = _CHOICE.match(line, found.start())
            syntax = choice and _BRANCH.match(line, choice.end())
            opened.append(bool(syntax))
            branches += bool(syntax)
        elif opened and opened.pop():
            syntax = _BRANCH.match(line, at)
            opened += [True] * bool(syntax)
            branches -= not syntax
            syntax = syntax or _CHOICE_END.match(line, at)
        if syntax:
            yield start, found.start(), in_choice
            start = at = syntax.end()
    yield start, len(line), False
