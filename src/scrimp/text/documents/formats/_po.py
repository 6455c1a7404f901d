"""gettext's PO. polib reads it, and new translations are put into the file's own lines."""

import re
from pathlib import Path

from scrimp.errors import InputError
from scrimp.text._sources import Direction, Reading
from scrimp.text._whole_files import library, parsed_po
from scrimp.text.documents._protected import protected
from scrimp.text.documents.formats._document import LineCounter, Message, spliced

_STRINGS = r'(?:\s*"[^\n]*")++'
_ENTRY = re.compile(
    rf"(?m)^(?P<flags>[ \t]*#,[^\n]*\n(?:\s*#[^\n|~]*\n)*)?(?:[ \t]*#\|[^\n]*\n)*"
    rf"(?P<context>[ \t]*msgctxt{_STRINGS}\s*)?[ \t]*msgid(?P<id>{_STRINGS})\s*"
    rf"(?:msgid_plural{_STRINGS}\s*)?(?P<forms>(?:\s*msgstr(?:\[\d+\])?{_STRINGS})+)"
)
_MOST_FORMS = 6


class Po:
    """Each untranslated message gets a translation, and the flag `fuzzy`."""

    def __init__(self, path: Path, reading: Reading, direction: Direction) -> None:
        self._text, entries = parsed_po(path, reading.encoding)
        self._escaped = library("polib", path).escape
        self.languages = {
            (entries.metadata.get("X-Source-Language", ""), entries.metadata.get("Language", ""))
        }
        stated = re.search(r"nplurals\s*=\s*([1-9])", entries.metadata.get("Plural-Forms", ""))
        self._forms = min(int(stated[1]), _MOST_FORMS) if stated else None
        places = [
            m
            for m in _ENTRY.finditer(self._text)
            if m["context"] or m["id"].strip('" \t\r\n') or "\\" in m["id"]
        ]
        live = [entry for entry in entries if not entry.obsolete and (entry.msgid or entry.msgctxt)]
        if len(places) != len(live):
            raise InputError(
                f"{path} has an entry with no msgstr, or in an unusual order. Tidy it with msgcat."
            )
        self._entries = [
            (e, m)
            for e, m in zip(live, places, strict=True)
            if e.msgid.strip() and not all(e.msgstr_plural.values() or [e.msgstr])
        ]
        line = LineCounter(self._text)
        self.messages = [
            Message(line(place.start("id")), text)
            for entry, place in self._entries
            for text in filter(None, [entry.msgid, entry.msgid_plural])
        ]

    def written(self, translations: list[str]) -> bytes:
        texts, changes = iter(translations), []
        ending = "\r\n" if "\r\n" in self._text else "\n"
        for entry, place in self._entries:
            lines = [f'msgstr "{self._escaped(singular := next(texts))}"']
            if entry.msgid_plural:
                plural, count = next(texts), max(self._forms or 0, len(entry.msgstr_plural))
                count = (
                    self._forms if self._forms and not any(entry.msgstr_plural.values()) else count
                )
                # With other than two forms, the first also serves for numbers besides one.
                is_alike = _placeholders(entry.msgid) == _placeholders(entry.msgid_plural)
                first = singular if count == 2 or (count > 2 and is_alike) else plural
                forms = (
                    entry.msgstr_plural.get(n) or (plural if n else first) for n in range(count)
                )
                lines = [f'msgstr[{n}] "{self._escaped(form)}"' for n, form in enumerate(forms)]
            if place["flags"] and not entry.fuzzy:
                at = place.start() + place["flags"].index("#,") + 2
                changes.append((at, at, " fuzzy,"))
            elif not entry.fuzzy:
                changes.append((place.start(), place.start(), f"#, fuzzy{ending}"))
            changes.append((*place.span("forms"), ending.join(lines)))
        text = spliced(self._text, changes)
        return re.sub(
            r"(?i)(Content-Type:[^\n]*charset=)(?!utf-8)[\w.-]+", r"\1UTF-8", text, count=1
        ).encode()


def _placeholders(text: str) -> list[str]:
    return sorted(span.text for span in protected(text) if span.is_markup)
