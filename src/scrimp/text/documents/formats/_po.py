"""gettext's PO. New translations are put into the file's own text."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from scrimp.text._po_file import Entry, PoFile, quoted
from scrimp.text._reading import printable
from scrimp.text._sources import Direction, Reading
from scrimp.text.documents.formats._catalogue import (
    Catalogue,
    Finding,
    Translation,
    read_earlier,
)
from scrimp.text.documents.formats._document import (
    Change,
    LineCounter,
    Message,
    ends_after,
    spliced,
)
from scrimp.text.documents.formats._format_flags import formats_of, has_only_apostrophes
from scrimp.text.documents.formats._po_forms import Forms
from scrimp.text.documents.formats._po_header import Header, target_of
from scrimp.text.documents.formats._po_merging import merged_po

_NOTE = "# scrimp: "
_OLD_NOTE = re.compile(f"(?m)^{_NOTE}.*\n")
# No model writes these, so the texts between them are translated apart.
_CONTROL = re.compile(r"(\x1b\[[\d;]*m|[\0-\x08\v\f\x0e-\x1f\x7f]|\r(?!\n)|(?<=\S) *\t)")


class Po(Catalogue):
    """Each untranslated message gets a translation, the flag `fuzzy` and any notes."""

    has_short_ids = False
    part_marks = b"\\\t["
    part_bytes = 400

    def __init__(
        self, path: Path, reading: Reading, direction: Direction, earlier: Path | None = None
    ) -> None:
        file = PoFile.read(path, reading.encoding)
        old = read_earlier(earlier, lambda name: PoFile.read(name, reading.encoding))
        if old and old.entries:
            target_of(file, direction)
            file, self.holds_earlier = merged_po(old, file)
        self._file = file
        self._header = Header(file, direction)
        self._forms = Forms(self._header.rule)
        self._entries = [
            entry
            for entry in file.messages
            if entry.source.text.strip() and self._forms.sources(entry)
        ]
        line = LineCounter(file.text)
        self.messages = [
            Message(line(entry.source.start), text)
            for entry in self._entries
            for source in dict.fromkeys(self._forms.sources(entry).values())
            for text in _texts(source, entry)
        ]

    def finished(self, translations: Sequence[Translation]) -> tuple[bytes, Iterable[Finding]]:
        remaining = iter(translations)
        changes = self._header.changes()
        named: dict[Change, tuple[str, list[str]]] = {}  # by the change that ends at the msgid
        for entry in self._entries:
            forms, reasons = self._translated(entry, remaining)
            marks = self._marks(entry, reasons)
            changes += [marks, self._written_forms(entry, forms)]
            if reasons:
                named[marks] = entry.source.text, reasons
        changes.sort(key=lambda change: change[0])  # the header need not come first
        text = spliced(self._file.text, changes)
        line = LineCounter(text)
        findings = []
        for change, end in zip(changes, ends_after(changes), strict=True):
            source, reasons = named.get(change, ("", []))
            findings += [Finding(line(end), reason, source) for reason in reasons]
        return text.encode(errors="replace"), findings

    def _translated(
        self, entry: Entry, translations: Iterator[Translation]
    ) -> tuple[dict[int, str], list[str]]:
        """Return the text of each new form, and the reasons to check the message."""
        sources = self._forms.sources(entry)
        by_source = {}
        reasons: list[str] = []
        for source in dict.fromkeys(sources.values()):
            own = [next(translations) for _ in _texts(source, entry)]
            by_source[source] = _joined(source, entry, (each.text for each in own))
            reasons += (reason for each in own for reason in each.reasons)
        forms = {form: by_source[source] for form, source in sources.items()}
        reasons += self._forms.faults(entry, forms)
        return forms, list(dict.fromkeys(reasons))

    def _marks(self, entry: Entry, reasons: list[str]) -> Change:
        """Return all that comes before the msgid, with notes and the flag `fuzzy`."""
        text = self._file.text
        ending = self._file.ending
        if entry.flags_at is None:
            at = entry.body_at
            flag = f"#, fuzzy{ending}"
        else:
            at = entry.flags_at
            flag = "" if "fuzzy" in entry.flags else " fuzzy,"
        comments = _OLD_NOTE.sub("", text[entry.start : at] + flag + text[at : entry.source.start])
        notes = "".join(f"{_NOTE}{printable(reason)}{ending}" for reason in reasons)
        return entry.start, entry.source.start, notes + comments

    def _written_forms(self, entry: Entry, new: dict[int, str]) -> Change:
        old = entry.forms
        if entry.plural is None:
            return old[0].start, entry.end, f"msgstr {quoted(new[0])}"
        lines = {
            number: self._file.text[form.start : form.end]
            for number, form in enumerate(old)
            if form.text
        }
        lines |= {number: f"msgstr[{number}] {quoted(text)}" for number, text in new.items()}
        return old[0].start, entry.end, self._file.ending.join(lines[n] for n in sorted(lines))


def _texts(source: str, entry: Entry) -> list[str]:
    """Return the parts of a source that go to the model, without the spaces at their ends."""
    if _doubles_apostrophes(source, entry):
        source = source.replace("''", "'")
    return [part.strip() for part in _CONTROL.split(source)[::2] if part.strip()]


def _joined(source: str, entry: Entry, translations: Iterator[str]) -> str:
    """Return `source` with a translation in place of each of its `_texts`."""
    doubles = _doubles_apostrophes(source, entry)
    parts = _CONTROL.split(source)
    for index in range(0, len(parts), 2):
        text = parts[index].strip()
        if text:
            translation = next(translations).strip() or text
            if doubles:
                translation = re.sub("'+", "''", translation)
            parts[index] = parts[index].replace(text, translation, 1)
    return "".join(parts)


def _doubles_apostrophes(source: str, entry: Entry) -> bool:
    """In Java, a lone apostrophe would turn off every argument after it."""
    return "java" in formats_of(entry.flags) and has_only_apostrophes(source)
