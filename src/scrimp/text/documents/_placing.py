"""Putting protected text back into the translation of a sentence that it was taken out of.

The spans divide the sentence into segments. Hiding a segment from the model makes the words that
translate it less likely, which shows where they are. The segments then share out the translation's
words in order, so tags stay nested and `%s` never passes `%d`.
"""

from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import regex
from numpy.typing import NDArray

from scrimp.text.documents._patterns import WORDS
from scrimp.text.documents._protected import Span, between, partners

Scores = NDArray[np.floating]
_NOISE = 0.2  # nats; a word that loses less than this depends on no part of the source
_SAME_PAIR = 0.6  # the worth of a word in another segment that the same tags enclose
_PRIOR = 0.02  # the worth of a word's being as far along as its segment is
_OPENS = regex.compile(r"[\p{Ps}\p{Pi}¿¡]|\w+['\u2019]")
_CLOSES = regex.compile(r"[\p{Pe}\p{Pf}.,;:!?…\u3001\u3002]")
_WORDY = regex.compile(r"\w")
_SPACES = regex.compile(r"\s+")


class _Mark(NamedTuple):
    """A place between two segments, with the source's text on either side of it."""

    text: str
    role: str  # "open", "close" or "alone"
    before: str
    after: str


class Template:
    """A sentence without its spans. A glossary's term stays, and its translation is replaced."""

    def __init__(self, text: str, spans: list[Span]) -> None:
        parts, pairs = list(between(text, spans)), partners(spans)
        self._segments, self._marks = parts[:1], list[_Mark]()
        self._terms: dict[int, str] = {}  # by segment
        self._enclosed, opened = [0], [0]  # for each segment, the mark that opened its pair
        for index, (span, part) in enumerate(zip(spans, parts[1:], strict=True)):
            role = "alone" if index not in pairs else "open" if pairs[index] > index else "close"
            steps = [(span.text, role, part)]
            if span.kind == "term":
                self._terms[len(self._segments)] = span.text
                steps = [("", "open", text[span.start : span.end]), ("", "close", part)]
            for shown, role, segment in steps:
                self._marks.append(_Mark(shown, role, self._segments[-1], segment))
                opened = (
                    opened[:-1]
                    if role == "close"
                    else opened + [len(self._marks)] * (role == "open")
                )
                self._segments.append(segment)
                self._enclosed.append(opened[-1])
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
        cuts = _best_cuts(
            self._gains(len(words), losses), [bool(x.strip()) for x in self._segments]
        )
        texts = [
            self._terms.get(index)
            or (translation[words[a].start() : words[b - 1].end()] if a < b else "")
            for index, (a, b) in enumerate(pairwise(cuts))
        ]
        result, waiting = "", list[_Mark]()
        for index, text in enumerate(texts):
            waiting += self._marks[index - 1 : index]
            if index in self._terms and not result and translation[:1].isupper() and text.islower():
                text = text[0].upper() + text[1:]
            if text or index == len(texts) - 1:
                cut = cuts[index]
                gap = (
                    translation[words[cut - 1].end() : words[cut].start()]
                    if 0 < cut < len(words)
                    else ""
                )
                has_term = any(not mark.text for mark in waiting)
                result += (
                    _spaced(
                        waiting, result, _term_gap(gap, result, text) if has_term else gap, text
                    )
                    + text
                )
                waiting = []
        return result

    def _grouped(self, index: int) -> list[str]:
        """Part the words beside a mark from the rest, as they tell most about where it goes."""
        text = self._segments[index]
        starts = [m.start() for m in _SPACES.finditer(text.rstrip()) if m.start()]
        cuts = {*starts[: index > 0], *(starts[-1:] if index < len(self._marks) else ())}
        return [text[a:b] for a, b in pairwise([0, *sorted(cuts), len(text)])]

    def _joined(self, without: int | None = None) -> str:
        text, last = "", 0
        for number, (index, part) in enumerate(self._groups):
            if number == without or not part:
                continue
            if any(mark.role == "alone" for mark in self._marks[last:index]):
                if _CLOSES.match(part):
                    text = text.rstrip()
                elif _WORDY.match(part) and _WORDY.match(text[-1:]):
                    text += " "
            text, last = text + part, index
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
        gains = (1 - _SAME_PAIR) * shares + _SAME_PAIR * np.stack(
            [alike[pair] for pair in self._enclosed]
        )
        ends = np.array([0, *accumulate(len(text.strip()) for text in self._segments)])
        places = (np.arange(count) + 0.5) / max(1, count) * ends[-1]
        is_near = (ends[:-1, None] <= places) & (places < ends[1:, None])
        gains += _PRIOR * (is_near - 2.0 * (enclosed[:, None] > 0) * (losses is not None))
        return gains  # type: ignore[no-any-return]


def _best_cuts(gains: Scores, has_text: list[bool]) -> list[int]:
    """Give each segment a run of the words, for the most gain and few empty segments."""
    count = gains.shape[1]
    places, best, starts = np.arange(count + 1), np.full(count + 1, -np.inf), []
    best[0] = 0
    for row, is_wanted in zip(gains, has_text, strict=True):
        sums = np.concatenate([[0], row.cumsum()])
        leading = np.maximum.accumulate(best - sums)
        leader = np.maximum.accumulate(np.where(best - sums == leading, places, 0))
        some = np.concatenate([[-np.inf], leading[:-1] + sums[1:]]) + (1.0 if is_wanted else -0.01)
        starts.append(np.where(some > best, np.concatenate([[0], leader[:-1]]), places))
        best = np.maximum(some, best)
    cuts = [count]
    for start in reversed(starts):
        cuts.append(int(start[cuts[-1]]))
    return cuts[::-1]


def _term_gap(gap: str, left: str, right: str) -> str:
    """A term that replaces no word needs a space of its own."""
    is_joined = left[-1:].isascii() or right[:1].isascii()
    return gap or " " * bool(is_joined and _WORDY.match(left[-1:]) and _WORDY.match(right))


def _stands_apart(mark: _Mark) -> bool:
    """Return whether this is an opening bracket or quote that had a space before it."""
    return mark.role == "open" and 0 < len(mark.text) <= 2 and mark.before[-1:].isspace()


def _spaced(marks: list[_Mark], left: str, gap: str, right: str) -> str:
    """Return marks that meet between two words, with the spaces around and between them."""
    if all(mark.role != "alone" for mark in marks):
        closing = next((n for n, mark in enumerate(marks) if mark.role == "open"), len(marks))
        texts = [mark.text for mark in marks]
        if left and not gap and any(map(_stands_apart, marks)):
            gap = " "
        return "".join([*texts[:closing], gap, *texts[closing:]])
    inner = marks[0].text
    for first, second in pairwise(marks):
        inner += (" " if first.after.strip() else first.after) + second.text
    before, after = marks[0].before[-1:], marks[-1].after[:1]
    last_word = (WORDS.findall(left[-40:]) or [""])[-1]

    def space(source: str, target: str, is_tight: bool, is_break: bool) -> str:
        if (
            not target
            or is_break
            or (
                source
                and not source.isspace()
                and (source.isalnum() or source == target)
                and not is_tight
            )
        ):
            return ""
        return gap if is_tight else source if source.isspace() else " "

    return (
        space(before, left[-1:], bool(_OPENS.fullmatch(last_word)), inner[:1].isspace())
        + inner
        + space(after, right[:1], bool(_CLOSES.match(right)), inner[-1:].isspace())
    )
