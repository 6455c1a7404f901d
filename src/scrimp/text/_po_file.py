"""Parsing gettext's PO in one pass, which gives each message and its place in the file.

polib cannot write a file back as it was: it reorders the header, wraps lines anew, moves obsolete
messages and doubles the backslash of an octal escape, which it does not decode. It also takes
quadratic time on long comments. It serves only the runs that began with it, under text rules 2.
"""

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from scrimp.errors import InputError
from scrimp.text._reading import fault
from scrimp.text._whole_files import po_encoding, whole_text

STRING = re.compile(r'"(?:[^"\\\n]++|\\.)*+"')
_TOKEN = re.compile(
    r'(?P<obsolete>#~(?=[ \t]*(?:msg|")))'
    r"|(?P<comment>#[^\n]*)"
    r"|(?P<keyword>msgctxt|msgid_plural|msgid|msgstr(?:[ \t]*\[[ \t]*(?P<form>\d{1,2})[ \t]*\])?)"
    rf"|(?P<string>{STRING.pattern})"
    r"|\S"
)
_ESCAPE = re.compile(rb"\\(?:(?P<octal>[0-7]{1,3})|x(?P<hex>[0-9A-Fa-f]{1,2})|(?P<letter>.))")
_LETTERS = dict(zip('\a\b\f\n\r\t\v"\\', 'abfnrtv"\\', strict=True))
_BY_LETTER = {letter.encode(): character.encode() for character, letter in _LETTERS.items()}
_ESCAPED = {code: f"\\{code:03o}" for code in (*range(32), 127)}
_ESCAPED |= {ord(character): f"\\{letter}" for character, letter in _LETTERS.items()}
_NOT_PO = "this is not PO. msgfmt can show why."


class Field(NamedTuple):
    """A keyword with its strings. `start` and `end` are offsets into the file's text."""

    keyword: str
    text: str
    start: int
    end: int


@dataclass(slots=True)
class Entry:
    start: int  # of its first comment or keyword
    flags: list[str] = field(default_factory=list)
    flags_at: int | None = None  # just after its last "#,"
    body_at: int | None = None  # of its first "#|" or keyword, before which flags belong
    is_obsolete: bool = False
    fields: list[Field] = field(default_factory=list)

    @property
    def context(self) -> str | None:
        return self._text_of("msgctxt")

    @property
    def source(self) -> Field:
        return next(each for each in self.fields if each.keyword == "msgid")

    @property
    def plural(self) -> str | None:
        return self._text_of("msgid_plural")

    @property
    def forms(self) -> list[Field]:
        """The translation, or each of its plural forms."""
        return [each for each in self.fields if each.keyword.startswith("msgstr")]

    @property
    def end(self) -> int:
        return self.fields[-1].end

    @property
    def is_header(self) -> bool:
        return not self.is_obsolete and self.context is None and not self.source.text

    @property
    def is_message(self) -> bool:
        return not self.is_obsolete and not self.is_header

    @property
    def has_translation(self) -> bool:
        return any(form.text for form in self.forms)

    def _text_of(self, keyword: str) -> str | None:
        return next((each.text for each in self.fields if each.keyword == keyword), None)


class PoFile:
    """The entries of `text`. `path` names it in errors."""

    def __init__(self, path: Path, text: str, *, is_utf8: bool = True) -> None:
        self.path = path
        self.text = text
        self.ending = "\r\n" if "\r\n" in text else "\n"
        self._is_utf8 = is_utf8
        self.entries = list(self._entries())
        self.header = next((each for each in self.entries if each.is_header), None)
        self.messages = [each for each in self.entries if each.is_message]

    @classmethod
    def read(cls, path: Path, encoding: str) -> "PoFile":
        encoding = po_encoding(path, encoding)
        text = whole_text(path, encoding)
        if "\n" not in text:
            text = text.replace("\r", "\n")
        return cls(path, text, is_utf8=codecs.lookup(encoding).name.startswith("utf-8"))

    def stated(self, name: str) -> str:
        """Return the value of a field of the header, or "" if there is none."""
        header = self.header.forms[0].text if self.header else ""
        found = re.search(f"(?im)^{name}:(.*)", header)
        return found[1].strip() if found else ""

    def fault(self, offset: int, message: str) -> InputError:
        return fault(self.path, 1 + self.text.count("\n", 0, offset), message)

    def _entries(self) -> Iterator[Entry]:
        entry = None
        for part in self._parts():
            is_translation = part.keyword.startswith("msgstr")
            if entry and _is_whole(entry) and not is_translation:
                yield entry
                entry = None
            entry = entry or Entry(part.start)
            if part.keyword == "#" and not entry.fields:
                _add_comment(entry, part)
            elif part.keyword in _expected(entry):
                self._add_field(entry, part)
            else:
                raise self.fault(part.start, _NOT_PO)
        if entry and _is_whole(entry):
            yield entry
        elif entry and entry.fields:
            raise self.fault(entry.fields[0].start, "this message has no msgstr. Add one.")

    def _add_field(self, entry: Entry, part: Field) -> None:
        if not entry.fields:
            entry.is_obsolete = self.text.startswith("#~", part.start)
        if entry.body_at is None:
            entry.body_at = part.start
        entry.fields.append(part)

    def _parts(self) -> Iterator[Field]:
        """Yield each keyword with its strings, and each comment under the keyword "#"."""
        keyword = ""
        strings: list[str] = []
        start = 0
        end = 0
        mark = None  # the place of a "#~" just before this token
        for token in _TOKEN.finditer(self.text):
            kind = token.lastgroup
            if kind == "obsolete":
                mark = token.start()
                continue
            if kind == "string" and keyword:
                strings.append(self._decoded(token))
                end = token.end()
            elif kind in ("keyword", "comment") and (strings or not keyword):
                if keyword:
                    yield Field(keyword, "".join(strings), start, end)
                keyword = _keyword(token)
                strings = []
                start = token.start() if mark is None else mark
                if kind == "comment":
                    yield Field("#", token[0], *token.span())
            else:
                raise self.fault(token.start(), _NOT_PO)
            mark = None
        if keyword and not strings:
            raise self.fault(start, _NOT_PO)
        if keyword:
            yield Field(keyword, "".join(strings), start, end)

    def _decoded(self, token: re.Match[str]) -> str:
        try:
            return unescaped(token[0], is_utf8=self._is_utf8)
        except ValueError:
            reason = "an escape here is not UTF-8. Write the character itself."
            raise self.fault(token.start(), reason) from None


def unescaped(string: str, *, is_utf8: bool = True) -> str:
    """Return the text of a quoted string. Octal and hexadecimal escapes are bytes."""

    def meaning(escape: re.Match[bytes]) -> bytes:
        if escape["letter"]:
            return _BY_LETTER.get(escape["letter"], escape[0])
        base = 8 if escape["octal"] else 16
        code = int(escape["octal"] or escape["hex"], base)
        if code > 127 and not is_utf8:
            raise ValueError(code)
        return bytes([code])

    return _ESCAPE.sub(meaning, string[1:-1].encode()).decode()


def quoted(text: str) -> str:
    return f'"{text.translate(_ESCAPED)}"'


def _keyword(token: re.Match[str]) -> str:
    if token["form"]:
        return f"msgstr[{int(token['form'])}]"
    return token["keyword"] or ""


def _expected(entry: Entry) -> tuple[str, ...]:
    """Return the keywords that may come next."""
    last = entry.fields[-1].keyword if entry.fields else ""
    match last:
        case "":
            return "msgctxt", "msgid"
        case "msgctxt":
            return ("msgid",)
        case "msgid":
            return "msgid_plural", "msgstr"
        case "msgstr":
            return ()
    return (f"msgstr[{len(entry.forms)}]",)


def _is_whole(entry: Entry) -> bool:
    return bool(entry.fields) and entry.fields[-1].keyword.startswith("msgstr")


def _add_comment(entry: Entry, comment: Field) -> None:
    if comment.text.startswith("#,"):
        entry.flags += comment.text[2:].replace(",", " ").split()
        entry.flags_at = comment.start + 2
    elif comment.text.startswith("#|") and entry.body_at is None:
        entry.body_at = comment.start
