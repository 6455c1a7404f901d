"""SRT and WebVTT. Their libraries rewrite tags and settings, so cues are replaced in place."""

import re
from pathlib import Path

from scrimp.errors import InputError
from scrimp.text._sources import Direction, Reading
from scrimp.text._whole_files import whole_text
from scrimp.text.documents.formats._document import LineCounter, Message, encoded_like, spliced

_TIMES = r"[ \t]*\d[\d:.,]{3,16}[ \t]*-->[^\n]*"
# A cue ends at a blank line or, in a careless file, at the next one's number and times.
_CUE = re.compile(rf"(?m)^{_TIMES}((?:\n(?!(?:[ \t]*\d+[ \t\r]*\n)?{_TIMES})[ \t]*\S[^\n]*)*)")


class Subtitles:
    def __init__(self, path: Path, reading: Reading, direction: Direction) -> None:
        self._path, self._text = path, whole_text(path, reading.encoding)
        cues = list(_CUE.finditer(self._text))
        if not cues and self._text.strip() and not self._text.startswith("WEBVTT"):
            raise InputError(f"{path} has no cue with times. For plain lines, add --raw.")
        self._ranges = [(c.start(1) + 1, c.start(1) + len(c[1].rstrip())) for c in cues if c[1]]
        line = LineCounter(self._text)
        self.messages = [Message(line(a), self._text[a:b]) for a, b in self._ranges]

    def written(self, translations: list[str]) -> bytes:
        # A blank line would end the cue, and an arrow would begin another.
        texts = (re.sub(r"\n\s*\n", "\n", text).replace("-->", "→") for text in translations)
        changes = [(a, b, text) for (a, b), text in zip(self._ranges, texts, strict=True)]
        return encoded_like(spliced(self._text, changes), self._path)
