"""SRT and WebVTT. Their libraries rewrite tags and settings, so cues are replaced in place.

A sentence is translated whole, and then shared out between the lines and cues that it came from.
"""

from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import regex

from scrimp.errors import InputError
from scrimp.text._sources import Direction, Reading
from scrimp.text._whole_files import whole_text
from scrimp.text.documents._patterns import UNSPACED
from scrimp.text.documents._protected import masked, partners, protected
from scrimp.text.documents._sharing import shared_out
from scrimp.text.documents.formats._document import LineCounter, Message, encoded_like, spliced

_TIME = r"\d[\d:.,]{3,16}"
_TIMES = rf"[ \t]*{_TIME}[ \t]*-->"
# A cue ends at a blank line or, in a careless file, at the next one's number and times.
_CUE = regex.compile(
    rf"(?m)^[ \t]*(?P<start>{_TIME})[ \t]*-->[ \t]*(?P<end>{_TIME})?[^\n]*"
    rf"(?:\n(?!(?:[ \t]*\d+[ \t\r]*\n)?{_TIMES})(?P<line>[ \t]*\S[^\n]*))*"
)
_WORDS = regex.compile(r"\s*(?P<dash>(?:[-\u2013\u2014](?!\d)|>>)\s*)?(?P<words>\S(?:.*\S)?)")
_SPEAKER = regex.compile(r"(?:\p{Lu}[\p{Lu} ]{1,30}:|[\[(♪♫#])")
_ENDED = regex.compile(r"(?r)[\p{Sentence_Terminal}…♪♫#)\]][\"'\p{Pf}\p{Pe}\s]{0,4}$")
_GOES_ON = regex.compile(r"\W{0,4}\p{Ll}")
_BREAK = regex.compile(r"[ \t]{0,80}[\r\n]\s*")
_UNSPACED = regex.compile(UNSPACED)
_LINES_PER_STOP = 4  # a file with fewer stops than this is taken to use none
_LONGEST_PAUSE = 3.0  # seconds between two cues of one sentence
_MOST_LINES = 8  # in one sentence; speech that a machine has written down may have no stops


class _Line(NamedTuple):
    """The words of a cue's line, without the dash and the tags around them."""

    start: int
    end: int
    text: str
    prose: str  # the same without any tags
    cue: int
    pause: float  # since the cue before
    is_a_turn: bool  # whether another speaker begins


class Subtitles:
    def __init__(self, path: Path, reading: Reading, direction: Direction) -> None:
        self._path = path
        self._text = whole_text(path, reading.encoding)
        text = regex.sub(r"\r(?!\n)", "\n", self._text)
        if text.strip() and not text.startswith("WEBVTT") and not _CUE.search(text):
            raise InputError(
                f"{path} has no cue with times. To take it as lines, give text:{path}."
            )
        self._sentences = _sentences(list(_lines(text)))
        line_at = LineCounter(text)
        self._first_lines = [line_at(lines[0].start) for lines in self._sentences]
        self.messages = list(map(Message, self._first_lines, map(_joined, self._sentences)))

    def written(self, translations: list[str]) -> bytes:
        """Return the file. Each message then has its line there, as a cue may have lost one."""
        changes: list[tuple[int, int, str]] = []
        lost = 0
        for index, (lines, text) in enumerate(zip(self._sentences, translations, strict=True)):
            self.messages[index] = Message(self._first_lines[index] - lost, _joined(lines))
            if text != _joined(lines):
                own = list(self._changes(lines, text.replace("-->", "→")))  # it would begin a cue
                lost += sum(bool(_BREAK.search(self._text, start, end)) for start, end, _ in own)
                changes += own
        return encoded_like(spliced(self._text, changes), self._path)

    def _changes(self, lines: list[_Line], translation: str) -> Iterator[tuple[int, int, str]]:
        cues = [list(own) for _, own in groupby(lines, lambda line: line.cue)]
        shown = translation
        for cue, share in zip(cues, shared_out(translation, list(map(_joined, cues))), strict=True):
            shown = share or shown  # with too few words for every cue, the last ones stay on screen
            texts = shared_out(shown, [line.text for line in cue])
            for index, (line, text) in enumerate(zip(cue, texts, strict=True)):
                if text or not index:
                    yield line.start, line.end, text
                else:  # a blank line would end the cue, so only its tags stay
                    start = cue[index - 1].end
                    yield start, line.end, _BREAK.sub("", self._text[start : line.start])


def _lines(text: str) -> Iterator[_Line]:
    last_end = 0.0
    for number, cue in enumerate(_CUE.finditer(text)):
        pause = _seconds(cue["start"]) - last_end
        last_end = _seconds(cue["end"] or cue["start"])
        for start, end in cue.spans("line"):
            line = text[start:end]
            spans = protected(line)
            prose = masked(line, spans)
            found = _WORDS.match(prose)
            if not found:
                continue
            first, last = found.span("words")
            for opening, closing in partners(spans).items():  # a pair around only some words
                if first <= spans[opening].start < last or first <= spans[closing].start < last:
                    first = min(first, spans[opening].start)
                    last = max(last, spans[opening].end)
            is_a_turn = bool(found["dash"] or _SPEAKER.match(line, first)) or "<v " in line[:first]
            words = line[first:last]
            yield _Line(
                start + first, start + last, words, found["words"], number, pause, is_a_turn
            )


def _seconds(time: str) -> float:
    whole, _, fraction = time.replace(",", ".").partition(".")
    seconds = 0
    for part in whole.split(":"):
        seconds = 60 * seconds + int(part or 0)
    return seconds + float(f"0.{fraction.replace('.', '').replace(':', '')}")


def _sentences(lines: list[_Line]) -> list[list[_Line]]:
    # Lyrics and Chinese subtitles have no stops, so there a missing one means nothing.
    stops = sum(bool(_ENDED.search(line.prose)) for line in lines)
    has_stops = _LINES_PER_STOP * stops >= len(lines)
    sentences: list[list[_Line]] = []
    for line in lines:
        is_open = bool(sentences) and len(sentences[-1]) < _MOST_LINES
        if is_open and _goes_on(sentences[-1][-1], line, has_stops=has_stops):
            sentences[-1].append(line)
        else:
            sentences.append([line])
    return sentences


def _goes_on(last: _Line, line: _Line, *, has_stops: bool) -> bool:
    if line.is_a_turn:
        return False
    is_lower = bool(_GOES_ON.match(line.prose))
    if _ENDED.search(last.prose) and not is_lower:
        return False
    if line.cue == last.cue:
        return True
    is_a_title = last.prose.isupper() and not line.prose.isupper()
    if is_a_title or abs(line.pause) > _LONGEST_PAUSE:
        return False
    return has_stops or is_lower or last.prose.endswith((",", "\uff0c", "\u3001"))


def _joined(lines: list[_Line]) -> str:
    text = lines[0].text
    for line in lines[1:]:
        if not (_UNSPACED.match(text[-1]) and _UNSPACED.match(line.text)):
            text += " "
        text += line.text
    return text
