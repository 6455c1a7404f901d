"""Putting protected text back into the translation of a sentence that it was taken out of.

The spans divide the sentence into segments. Hiding a segment from the model makes the words that
translate it less likely, which shows where they are. The segments then share out the translation's
words in order, so tags stay nested and `%s` never passes `%d`.
"""

from itertools import accumulate, pairwise
from typing import Literal, NamedTuple

import numpy as np
import regex
from numpy.typing import NDArray

from scrimp.text.documents._patterns import WORDS
from scrimp.text.documents._protected import Span, between, partners

Scores = NDArray[np.floating]
_Role = Literal["open", "close", "alone"]

_NOISE = 0.2  # nats; a word that loses less than this depends on no part of the source
_SAME_PAIR = 0.6  # the worth of a word in another segment that the same tags enclose
_PRIOR = 0.02  # the worth of a word's being as far along as its segment is
_ENCLOSED_COST = 2.0  # in priors, so that a word goes between tags only on the model's evidence
_FILLING_GAIN = 1.0  # for giving any words to a segment that had text
_EMPTY_GAIN = -0.01  # and to one that had none
_LONGEST_BRACKET = 2  # characters
_LONGEST_WORD = 40
_OPENS = regex.compile(r"[\p{Ps}\p{Pi}¿¡]|\w+['\u2019]")
_CLOSES = regex.compile(r"[\p{Pe}\p{Pf}.,;:!?…\u3001\u3002]")
_WORDY = regex.compile(r"\w")
_SPACES = regex.compile(r"\s+")


class _Mark(NamedTuple):
    """A place between two segments, with the source's text on either side of it."""

    text: str
    role: _Role
    before: str
    after: str


class Template:
    """A sentence without its spans. A glossary's term stays, and its translation is replaced."""

    def __init__(self, text: str, spans: list[Span]) -> None:
        first, *parts = between(text, spans)
        self._segments = [first]
        self._marks: list[_Mark] = []
        self._terms: dict[int, str] = {}  # by segment
        pairs = partners(spans)
        for index, (span, part) in enumerate(zip(spans, parts, strict=True)):
            if span.kind == "term":  # its own words are a segment, between two empty marks
                self._terms[len(self._segments)] = span.text
                self._add("", "open", text[span.start : span.end])
                self._add("", "close", part)
            else:
                self._add(span.text, _role_of(index, pairs), part)
        self._enclosed = _enclosing(self._marks)
        self._groups = [
            (index, text) for index in range(len(self._segments)) for text in self._grouped(index)
        ]
        self.text = self._joined()

    @property
    def needs_alignment(self) -> bool:
        return len({index for index, text in self._groups if text.strip()}) > 1

    @property
    def parts(self) -> int:
        return sum(bool(text.strip()) for _, text in self._groups)

    def hidden(self) -> list[str]:
        """Return the sentence without each group of words in turn."""
        return [self._joined(without=n) for n, (_, text) in enumerate(self._groups) if text.strip()]

    def filled(self, translation: str, losses: Scores | None) -> str:
        """Put the spans in. `losses` is what each of `hidden` costs each of the `WORDS`."""
        words = list(WORDS.finditer(translation))
        has_text = [bool(segment.strip()) for segment in self._segments]
        cuts = _best_cuts(self._gains(len(words), losses), has_text)
        result = ""
        waiting: list[_Mark] = []  # those since the last segment that got words
        for index, (first, stop) in enumerate(pairwise(cuts)):
            if index > 0:
                waiting.append(self._marks[index - 1])
            text = self._terms.get(index, "")
            if not text and first < stop:
                text = translation[words[first].start() : words[stop - 1].end()]
            term_comes_first = index in self._terms and not result
            if term_comes_first and translation[:1].isupper() and text.islower():
                text = text[0].upper() + text[1:]
            is_last = index == len(self._marks)
            if not text and not is_last:
                continue
            gap = ""
            if 0 < first < len(words):
                gap = translation[words[first - 1].end() : words[first].start()]
            is_beside_a_term = any(not mark.text for mark in waiting)
            if is_beside_a_term and not gap:
                gap = _term_gap(result, text)
            result += _spaced(waiting, result, gap, text) + text
            waiting = []
        return result

    def _add(self, text: str, role: _Role, segment: str) -> None:
        """Add a mark, and the segment after it."""
        self._marks.append(_Mark(text, role, self._segments[-1], segment))
        self._segments.append(segment)

    def _grouped(self, index: int) -> list[str]:
        """Part the words beside a mark from the rest, as they tell most about where it goes."""
        text = self._segments[index]
        starts = [m.start() for m in _SPACES.finditer(text.rstrip()) if m.start()]
        cuts: set[int] = set()
        if index > 0:  # a mark comes before it
            cuts.update(starts[:1])
        if index < len(self._marks):  # and one after it
            cuts.update(starts[-1:])
        return [text[a:b] for a, b in pairwise([0, *sorted(cuts), len(text)])]

    def _joined(self, without: int | None = None) -> str:
        text = ""
        last = 0  # the segment that `text` ends in
        for number, (index, part) in enumerate(self._groups):
            if number == without or not part:
                continue
            if any(mark.role == "alone" for mark in self._marks[last:index]):
                if _CLOSES.match(part):
                    text = text.rstrip()
                elif _WORDY.match(part) and _WORDY.match(text[-1:]):
                    text += " "
            text += part
            last = index
        return " ".join(text.split(" ")).strip().replace("  ", " ")

    def _gains(self, count: int, losses: Scores | None) -> Scores:
        """Return the worth of each word in each segment."""
        shares = np.zeros((len(self._segments), count))
        if losses is not None:
            owners = [index for index, text in self._groups if text.strip()]
            np.add.at(shares, owners, losses.clip(min=0))
            shares /= shares.sum(0) + _NOISE
        enclosed = np.array(self._enclosed)
        alike = {pair: shares[enclosed == pair].sum(0) for pair in set(self._enclosed)}
        in_the_same_pair = np.stack([alike[pair] for pair in self._enclosed])
        gains: Scores = (1 - _SAME_PAIR) * shares + _SAME_PAIR * in_the_same_pair

        ends = np.array([0, *accumulate(len(text.strip()) for text in self._segments)])
        places = (np.arange(count) + 0.5) / max(1, count) * ends[-1]
        is_near = (ends[:-1, None] <= places) & (places < ends[1:, None])
        priors = is_near.astype(np.float64)
        if losses is not None:
            priors[enclosed > 0] -= _ENCLOSED_COST
        gains += _PRIOR * priors
        return gains


def _role_of(index: int, pairs: dict[int, int]) -> _Role:
    if index not in pairs:
        return "alone"
    return "open" if pairs[index] > index else "close"


def _enclosing(marks: list[_Mark]) -> list[int]:
    """Return, for each segment, the number from 1 of the mark that opened its pair, or 0."""
    opened = [0]
    enclosing = [0]
    for number, mark in enumerate(marks, start=1):
        if mark.role == "open":
            opened.append(number)
        elif mark.role == "close":
            opened.pop()
        enclosing.append(opened[-1])
    return enclosing


def _best_cuts(gains: Scores, has_text: list[bool]) -> list[int]:
    """Give each segment a run of the words, for the most gain and few empty segments."""
    count = gains.shape[1]
    places = np.arange(count + 1)
    best = np.full(count + 1, -np.inf)  # the gain of the segments so far, by the words they take
    best[0] = 0
    starts = []  # for each segment, where it best starts if it ends at each place
    for row, is_wanted in zip(gains, has_text, strict=True):
        sums = np.concatenate([[0], row.cumsum()])
        leading = np.maximum.accumulate(best - sums)
        leader = np.maximum.accumulate(np.where(best - sums == leading, places, 0))
        with_words = np.concatenate([[-np.inf], leading[:-1] + sums[1:]])
        with_words += _FILLING_GAIN if is_wanted else _EMPTY_GAIN
        starts.append(np.where(with_words > best, np.concatenate([[0], leader[:-1]]), places))
        best = np.maximum(with_words, best)
    cuts = [count]
    for start in reversed(starts):
        cuts.append(int(start[cuts[-1]]))
    return cuts[::-1]


def _term_gap(left: str, right: str) -> str:
    """A term that replaces no word needs a space of its own."""
    uses_spaces = left[-1:].isascii() or right[:1].isascii()
    if uses_spaces and _WORDY.match(left[-1:]) and _WORDY.match(right):
        return " "
    return ""


def _stands_apart(mark: _Mark) -> bool:
    """Return whether this is an opening bracket or quote that had a space before it."""
    is_a_bracket = 0 < len(mark.text) <= _LONGEST_BRACKET
    return mark.role == "open" and is_a_bracket and mark.before[-1:].isspace()


def _spaced(marks: list[_Mark], left: str, gap: str, right: str) -> str:
    """Return marks that meet between two words, with the spaces around and between them."""
    if all(mark.role != "alone" for mark in marks):
        return _around_the_gap(marks, left, gap)
    inner = marks[0].text
    for first, second in pairwise(marks):
        inner += " " if first.after.strip() else first.after
        inner += second.text
    before = ""
    if left and not inner[:1].isspace():
        last_words = WORDS.findall(left[-_LONGEST_WORD:])
        if last_words and _OPENS.fullmatch(last_words[-1]):
            before = gap
        else:
            before = _space_like(marks[0].before[-1:], left[-1])
    after = ""
    if right and not inner[-1:].isspace():
        after = _space_like(marks[-1].after[:1], right[0])
        if _CLOSES.match(right):
            after = gap
    return before + inner + after


def _around_the_gap(marks: list[_Mark], left: str, gap: str) -> str:
    """Closing marks stay with the word before, and opening ones go with the word after."""
    closing = next((n for n, mark in enumerate(marks) if mark.role == "open"), len(marks))
    texts = [mark.text for mark in marks]
    if left and not gap and any(map(_stands_apart, marks)):
        gap = " "
    return "".join([*texts[:closing], gap, *texts[closing:]])


def _space_like(source: str, target: str) -> str:
    """Return what parts a mark from the character `target`, where the source had `source`."""
    if source.isspace():
        return source
    was_joined = source.isalnum() or source == target
    return "" if was_joined else " "
