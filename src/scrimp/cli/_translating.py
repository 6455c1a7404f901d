"""The work of `scrimp translate`."""

import json
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import BinaryIO, TypeVar

from scrimp.cli._console import LINE_SECONDS, say
from scrimp.cli._files import Files
from scrimp.cli._output import compressing
from scrimp.cli._reviews import Reviews, reviewing
from scrimp.search._settings import SearchSettings
from scrimp.tasks.translation.inference._faithful import Options, Review
from scrimp.tasks.translation.inference._hypotheses import Hypothesis
from scrimp.tasks.translation.inference._translator import OnReviews, Translator, translate_blocks
from scrimp.text._reading import LONGEST_LINE, fault
from scrimp.text._sources import Direction
from scrimp.text.documents.formats._catalogue import Finding, Translation
from scrimp.text.documents.formats._choosing import CatalogueFile, DocumentFile
from scrimp.text.documents.formats._document import Message
from scrimp.text.documents.formats._locales import with_prefix

_Line = TypeVar("_Line")


@dataclass(frozen=True)
class Translating:
    """One command's translator and settings."""

    translator: Translator
    direction: Direction
    search: SearchSettings
    options: Options

    def run(self, files: Files, *, as_json: bool) -> None:
        source = files.document
        with (
            reviewing(files.review) as reviews,
            files.output.opened() as raw,
            compressing(raw, files.output.file) as file,
        ):
            if source is None:
                self._lines(files, file, reviews, as_json=as_json)
            elif isinstance(source, CatalogueFile):
                self._catalogue(source, files, file, reviews)
            else:
                self._document(source, files, file, reviews)

    def _lines(self, files: Files, file: BinaryIO, reviews: Reviews, *, as_json: bool) -> None:
        for block in self._searched(files.blocks(self.direction[0]), reviews.add):
            for found in block:
                if as_json:
                    file.writelines(part.encode() for part in _as_json(found))
                else:
                    file.write(found[0].text.replace("\n", " ").encode())
                file.write(b"\n")
            file.flush()

    def _catalogue(
        self, source: CatalogueFile, files: Files, file: BinaryIO, reviews: Reviews
    ) -> None:
        languages = with_prefix(self.direction, _prefix_of(self.translator))
        catalogue = source.opened(files.reading, languages)
        data, findings = catalogue.finished(self._translated(catalogue.messages, source.path))
        file.write(data)
        reviews.add_findings(findings, shows_ids=catalogue.has_short_ids)
        if catalogue.holds_earlier:
            files.output.keeps_old = False
            say(f"{source.earlier} is updated, and keeps the translations that it had.")

    def _document(
        self, source: DocumentFile, files: Files, file: BinaryIO, reviews: Reviews
    ) -> None:
        document = source.opened(files.reading, self.direction)
        translations = self._translated(document.messages, source.path)
        file.write(document.written([each.text for each in translations]))
        sheet_of = getattr(document, "sheet_of", lambda _: None)  # only a workbook has sheets
        # The lines are read only now, so that writing may move them.
        reviews.add_findings(
            Finding(message.line, reason, sheet_of(index))
            for index, message in enumerate(document.messages)
            for reason in translations[index].reasons
        )

    def _translated(self, messages: list[Message], path: Path) -> list[Translation]:
        for message in messages:
            if len(message.text) > LONGEST_LINE:
                reason = f"this text has over {LONGEST_LINE:,} characters. Split it."
                raise fault(path, message.line, reason)
        reasons: dict[int, list[str]] = defaultdict(list)  # by the message's number, from 1

        def note(reviews: Iterable[Review]) -> None:
            for number, reason in reviews:
                reasons[number].append(reason)

        translating = replace(self, options=replace(self.options, keeps_breaks=True))
        blocks = translating._searched([(message.text for message in messages)], note)
        translations = [
            Translation(found[0].text, tuple(reasons.pop(number, ())))
            for number, found in enumerate(chain.from_iterable(blocks), start=1)
        ]
        say(f"Translated {len(messages):,} texts of {path}.")
        return translations

    def _searched(
        self, blocks: Iterable[Iterable[str]], on_reviews: OnReviews
    ) -> Iterator[list[Sequence[Hypothesis]]]:
        translated = translate_blocks(
            self.translator, blocks, self.direction, self.search, self.options, on_reviews
        )
        return _counting_lines(translated)


def _counting_lines(blocks: Iterable[list[_Line]]) -> Iterator[list[_Line]]:
    """Yield the translated blocks unchanged, and periodically report how many lines are done."""
    began = time.monotonic()
    shown = began
    count = 0
    for block in blocks:
        yield block
        count += len(block)
        now = time.monotonic()
        is_typed = len(block) <= 1  # only someone who types gives one line at a time
        if now - shown >= LINE_SECONDS and not is_typed:
            say(f"Translated {count:,} lines, {count / (now - began):,.0f} a second.")
            shown = now


def _prefix_of(translator: Translator) -> str:
    """Return the prefix in use, which may be a run's own. Only a pretrained tokenizer has one."""
    return str(getattr(translator._backend.tokenizer, "prefix", ""))


def _as_json(found: Iterable[Hypothesis]) -> Iterator[str]:
    """Yield a JSON list a hypothesis at a time, since a long line's need not all fit at once."""
    for rank, each in enumerate(found):
        yield ", " if rank else "["
        yield json.dumps(each._asdict(), ensure_ascii=False)
    yield "]"
