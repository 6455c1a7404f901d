"""Dividing a line into sentences, and the text between them that is copied as it is."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import regex
import sentencex

from scrimp.text.documents._protected import Patterns, Span, between, masked, partners, protected
from scrimp.text.tabular._languages import short_code

# A line break ends a sentence, unless the text merely goes on in the next line.
_BREAK = regex.compile(r"\n(?![ \t]{0,80}\p{Ll})")
_GAP = regex.compile(
    r"[\t\v\f\x1c-\x1e\x85\u2028\u2029]|\r(?!\n)|(?<=\S) {3}|(?<=(?<!\w)-[\w=-]{1,80}) {2}"
)
_TEXT = regex.compile(r"(?:[-*•\u2013\u2014]\s{1,80}(?=\S))?(\S(?:.*\S)?)", regex.DOTALL)
_LETTER = regex.compile(r"\p{L}")
_CHOICE = regex.compile(r"\{\s*\w+\s*,\s*(?:plural|select|selectordinal)\s*,\s*(?:offset:\d+)?")
_BRANCH = regex.compile(r"\s*=?\w+\s*\{")
_BRACE = regex.compile("[{}]")
_CHOICE_END = regex.compile(r"\s*\}?")
_AT_ONCE = 2**14  # characters
_MASKS = "X0"  # what `masked` fills a span with
_MOST_OVERRUN = 4  # how many times too long a part may grow, so as not to cut a span


class Sentence(NamedTuple):
    start: int  # in its line
    text: str
    spans: list[Span]  # counted from its own start
    is_cut: bool = False  # whether it is part of a sentence that is too long


class Dividing(NamedTuple):
    """How to divide a line.

    Attributes:
        longest: About the most characters in a part.
        split: Whether each sentence is a part. If not, only gaps and ICU's choices divide a line.
        protect: The user's own patterns of text to protect.
    """

    language: str
    longest: int
    split: bool = True
    protect: Patterns = ()


def sentences(line: str, how: Dividing) -> Iterator[Sentence]:
    """Yield the parts of a line to translate. Each has a letter."""
    for first, last, in_choice in _messages(line):
        for start, end in _stretches(line, first, last, how):
            for sentence in _sentences_in(line[start:end], how, in_choice=in_choice):
                yield sentence._replace(start=start + sentence.start)


def _sentences_in(text: str, how: Dividing, *, in_choice: bool) -> Iterator[Sentence]:
    spans = protected(text, how.protect)
    if in_choice:  # where # stands for the count
        counts = regex.finditer("#", masked(text, spans))
        spans = sorted(spans + [Span(*count.span(), "placeholder", "#") for count in counts])
    prose = masked(text, spans)
    starts = [span.start for span in spans]
    pairs = partners(spans)
    done = 0
    for first, last, is_cut in _bounds(text, prose, how):
        inside = range(bisect_left(starts, first), bisect_left(starts, last))
        # A tag stays with the sentence if its partner is in it.
        for other in (spans[pairs[index]] for index in inside if index in pairs):
            if done <= other.start < first and not prose[other.start : first].strip():
                first = other.start
            elif other.end > last and not prose[last : other.end].strip():
                last = other.end
        own = spans[bisect_left(starts, first) : bisect_left(starts, last)]
        own = [span._replace(start=span.start - first, end=span.end - first) for span in own]
        if any(map(_LETTER.search, between(text[first:last], own))):
            yield Sentence(first, text[first:last], own, is_cut)
        done = last


def count_sentences(line: str, language: str) -> int:
    return len(sentencex.segment(short_code(language), line[:_AT_ONCE]))


def _stretches(line: str, start: int, end: int, how: Dividing) -> Iterator[tuple[int, int]]:
    """Divide a very long text, between sentences if possible, to hold few spans at once."""
    last = _AT_ONCE * 3 // 4  # a span that begins later may be cut off, and so not be found
    while end - start > _AT_ONCE:
        text = line[start : start + _AT_ONCE]
        spans = protected(text, how.protect)
        prose = masked(text, spans)[:last]
        after_sentence = max(_sentence_ends(prose, how.language)[:-1], default=0)
        after_word = prose.rfind(" ") + 1
        stop = after_sentence or after_word or last
        stop = next((span.end for span in spans if span.start < stop < span.end), stop)
        yield start, start + stop
        start += stop
    yield start, end


def _bounds(text: str, prose: str, how: Dividing) -> Iterator[tuple[int, int, bool]]:
    ends = {len(prose), *_gap_ends(text, prose)}
    if how.split:
        ends.update(_sentence_ends(prose, how.language))
    for start, end in pairwise([0, *sorted(ends)]):
        is_cut = end - start > how.longest
        while start < end:
            stop = _cut(prose, start, end, how.longest)
            found = _TEXT.search(prose, start, stop)
            if found:
                yield *found.span(1), is_cut
            start = stop


def _gap_ends(text: str, prose: str) -> Iterator[int]:
    """A model would turn the space between two columns into a single one."""
    for gap in _GAP.finditer(text):
        if prose[gap.start()].isspace():  # or else it is inside a span
            yield gap.end()


def _cut(prose: str, start: int, end: int, longest: int) -> int:
    """Return where to stop: at a space if there is one, and never inside a protected span."""
    if end - start <= longest:
        return end
    space = prose.rfind(" ", start + longest // 2, start + longest)
    if space > 0:
        return space
    stop = start + longest
    latest = min(end, start + _MOST_OVERRUN * longest)
    while stop < latest and prose[stop] in _MASKS and prose[stop] == prose[stop - 1]:
        stop += 1
    return stop


def _sentence_ends(prose: str, language: str) -> list[int]:
    found = sentencex.get_sentence_boundaries(short_code(language), prose.replace("\n", " "))
    breaks = (each.end() for each in _BREAK.finditer(prose))
    return sorted({len(prose), *breaks, *(each["end_index"] for each in found[:-1])})


def _messages(line: str) -> Iterator[tuple[int, int, bool]]:
    """Yield the texts around and inside ICU's plural and select choices, without their syntax."""
    if "{" not in line or not _CHOICE.search(line):
        yield 0, len(line), False
        return
    start = 0  # of the text that has not been yielded
    at = 0
    branches = 0  # that are open
    opened: list[bool] = []  # for each open brace, whether it began a branch
    while found := _BRACE.search(line, at):
        at = found.end()
        in_choice = branches > 0
        syntax = None
        if found[0] == "{":
            choice = _CHOICE.match(line, found.start())
            if choice:
                syntax = _BRANCH.match(line, choice.end())
            opened.append(syntax is not None)
            if syntax:
                branches += 1
        elif opened and opened.pop():
            syntax = _BRANCH.match(line, at)
            if syntax:  # the choice's next branch opens
                opened.append(True)
            else:
                branches -= 1
                syntax = _CHOICE_END.match(line, at)
        if syntax:
            yield start, found.start(), in_choice
            start = syntax.end()
            at = start
    yield start, len(line), False
