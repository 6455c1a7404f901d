"""The work of `scrimp translate`, and its list of the lines that need a person's eye."""

import json
import sys
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from scrimp.cli._console import say
from scrimp.cli._progress import counting_lines
from scrimp.errors import InputError
from scrimp.search._settings import SearchSettings
from scrimp.text._reading import LONGEST_LINE, fault, stream_blocks
from scrimp.text._sources import Direction, Reading, input_blocks
from scrimp.text.documents.formats._document import Document
from scrimp.text.tabular._labels import language_of
from scrimp.translation.inference._faithful import Options, Review
from scrimp.translation.inference._hypotheses import Hypothesis
from scrimp.translation.inference._translator import Translator, translate_blocks

_MOST_LISTED = 10_000  # lines for each reason


class Translating:
    """One command's translator and settings, and the lines that it has found fault with."""

    def __init__(
        self, translator: Translator, direction: Direction, search: SearchSettings, options: Options
    ) -> None:
        self._translator, self._direction, self._search, self._options = (
            translator,
            direction,
            search,
            options,
        )
        self.reviews = Reviews()

    def lines(self, path: Path | None, reading: Reading, file: BinaryIO, *, as_json: bool) -> None:
        if path is None:
            blocks = stream_blocks(sys.stdin.buffer, "standard input", reading.encoding)  # type: ignore[arg-type]
        else:
            blocks = input_blocks(path, self._direction[0], reading)
        settings = self._direction, self._search, self._options, self.reviews.add
        for block in counting_lines(translate_blocks(self._translator, blocks, *settings)):
            for found in block:
                texts = _as_json(found) if as_json else [found[0].text.replace("\n", " ")]
                file.writelines(text.encode() for text in chain(texts, "\n"))
            file.flush()

    def document(self, document: Document, path: Path, file: BinaryIO) -> None:
        for stated in getattr(document, "languages", ()):
            self._check_languages(path, stated)
        messages = document.messages
        if long := next((each for each in messages if len(each.text) > LONGEST_LINE), None):
            raise fault(
                path, long.line, f"this text has over {LONGEST_LINE:,} characters. Split it."
            )

        def add(reviews: Iterable[Review]) -> None:
            self.reviews.add(each._replace(line=messages[each.line - 1].line) for each in reviews)

        texts, settings = (
            [[each.text for each in messages]],
            (self._direction, self._search, self._options, add),
        )
        found = chain.from_iterable(
            counting_lines(translate_blocks(self._translator, texts, *settings))
        )
        file.write(document.written([hypotheses[0].text for hypotheses in found]))
        say(f"Translated {len(messages):,} texts of {path}.")

    def _check_languages(self, path: Path, stated: Direction) -> None:
        for side, theirs, ours in zip(("from", "to"), stated, self._direction, strict=True):
            if None not in (codes := {language_of(theirs), language_of(ours)}) and len(codes) > 1:
                raise InputError(
                    f"{path} asks for a translation {side} {theirs}, but this one is {side} "
                    f"{ours}. Give --{side}, another model, or correct the file's header."
                )


def _as_json(found: Iterable[Hypothesis]) -> Iterator[str]:
    """Yield a JSON list a hypothesis at a time, since a long line's need not all fit at once."""
    for rank, each in enumerate(found):
        yield ", " if rank else "["
        yield json.dumps(each._asdict(), ensure_ascii=False)
    yield "]"


class Reviews:
    """The lines to check, by reason."""

    def __init__(self) -> None:
        self._lines: dict[str, array[int]] = defaultdict(lambda: array("q"))
        self._unlisted: dict[str, int] = defaultdict(int)

    def add(self, reviews: Iterable[Review]) -> None:
        for line, reason in reviews:
            if len(lines := self._lines[reason]) == _MOST_LISTED:
                self._unlisted[reason] += 1
            elif not lines or lines[-1] != line:
                lines.append(line)

    def show(self) -> None:
        for reason, lines in self._lines.items():
            more = f" and {self._unlisted[reason]:,} more" if self._unlisted[reason] else ""
            say(
                f"Check line{'s' * (len(lines) > 1)} {', '.join(map(str, lines))}{more}: {reason}.",
                style="yellow",
            )
