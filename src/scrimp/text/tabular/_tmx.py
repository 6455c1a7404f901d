"""Reading TMX, the XML of translation memories. No entity is expanded, and no DTD is read.

This uses expat. lxml's `iterparse` refuses files that runs have been trained on, such as one with
an undeclared prefix or a repeated `xml:id`, and its memory grows with each `xmlns` that it passes.
"""

import codecs
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn
from xml.parsers import expat

from scrimp.text._encoding import decode, opened
from scrimp.text._reading import LONGEST_LINE, fault
from scrimp.text._rules import TextRules
from scrimp.text.tabular._inline_codes import Code, as_placeholder, numbered
from scrimp.text.tabular._rows import DEEPEST, MOST_COLUMNS, Row, Sheet, keys_in_order, sampled

_DECLARED = re.compile(rb"""\s*<\?xml[^>]{0,100}?encoding\s*=\s*["']([\w.-]{1,40})["']""")
_CODES = {"bpt", "ept", "it", "ph", "ut"}  # these hold the original file's markup, not its text


def read_tmx(path: Path, encoding: str, rules: TextRules) -> Sheet:
    """Open a TMX file, with one column for each language.

    Regional variants get separate columns only if one translation unit has two of them.
    """
    units = _Units(
        path, keeps_codes=rules.keeps_inline_codes, matches_codes=rules.matches_inline_codes
    )
    sample, rows = sampled(units.read(_declared_encoding(path) or encoding))
    tags = keys_in_order(sample)
    labels: dict[str, str] = {}
    by_language = defaultdict[str, list[str]](list)
    for tag in sorted(tags, key=lambda tag: _language(tag) != _language(units.source)):
        regions = by_language[_language(tag)]
        if "-" in tag:
            regions.append(tag)
    for language, regions in by_language.items():
        if language in units.told_apart and len(regions) > 1:
            labels |= {tag: tag for tag in regions}
        else:
            labels[language] = regions[0] if len(regions) == 1 else language
    return Sheet(labels, sample, rows)


def _declared_encoding(path: Path) -> str | None:
    """Return the encoding in the XML declaration, or None if it is absent or a UTF.

    A declaration that can be read as ASCII is wrong if it says UTF-16.
    """
    with opened(path) as stream:
        declared = _DECLARED.match(stream.read(200))
    if not declared:
        return None
    try:
        name = codecs.lookup(declared[1].decode()).name
        "".encode(name)  # some codecs, such as base64, are not for text
    except (LookupError, UnicodeError):
        raise fault(path, 1, "its encoding is unknown. Save and declare it as UTF-8.") from None
    return None if name.startswith("utf") else name


class _Units:
    """A streaming parser that turns each translation unit (`<tu>`) into a row."""

    def __init__(self, path: Path, keeps_codes: bool, matches_codes: bool) -> None:
        self.source = ""  # the source language that the header declares
        self.told_apart: set[str] = set()  # languages with several regional variants in one unit
        self._path = path
        self._keeps_codes = keeps_codes
        self._matches_codes = matches_codes  # by their x, and not by their position
        self._parser = expat.ParserCreate()
        self._open: list[str] = []
        self._names: set[str] = set()  # element and attribute names, all of which expat keeps
        self._done: list[Row] = []
        self._line = 0
        self._chars = 0
        self._language = ""
        self._segments: dict[str, list[str | Code]] = {}
        self._codes = 0  # in this segment so far
        self._code: list[str] = []  # the text of the open code
        self._code_attributes: dict[str, str] = {}

    def read(self, encoding: str) -> Iterator[Row]:
        parser = self._parser
        unfinished = 0  # characters since the last block in which a unit ended
        parser.buffer_text = True
        parser.StartElementHandler = self._start
        parser.EndElementHandler = self._end
        parser.CharacterDataHandler = self._text
        parser.StartDoctypeDeclHandler = self._doctype
        parser.SkippedEntityHandler = self._entity
        with opened(self._path) as stream:
            for index, (text, problem) in enumerate(decode(stream, encoding)):
                if index == 0:
                    text = _with_blanks_moved(text)
                is_final = not text and not problem
                try:
                    parser.Parse(text, is_final)
                except expat.ExpatError as error:
                    reason = f"this is not XML ({expat.ErrorString(error.code)})"
                    way_out = "Write & as &amp; and < as &lt;, and check the file is complete."
                    raise fault(self._path, error.lineno, f"{reason}. {way_out}") from None
                if problem:
                    self._refuse(problem)
                unfinished += len(text)
                if self._done:
                    unfinished = 0
                if unfinished > LONGEST_LINE:
                    self._refuse(f"no unit ends within {LONGEST_LINE:,} characters. Shorten it.")
                yield from self._done
                self._done = []

    def _start(self, name: str, attributes: dict[str, str]) -> None:
        self._names.update(attributes, [name])
        name = name.rpartition(":")[2].lower()
        if name in _CODES and _CODES.isdisjoint(self._open) and self._matches_codes:
            self._code_attributes = attributes
        self._open.append(name)
        if len(self._open) > DEEPEST or len(self._names) > MOST_COLUMNS:
            self._refuse(
                f"it is nested over {DEEPEST} deep, or has over {MOST_COLUMNS:,} kinds of element "
                "and attribute. Export it again as plain TMX."
            )
        if len(self._open) == 1 and name != "tmx":
            self._refuse("this XML is not TMX. Export the memory as TMX, or as TSV.")
        if name == "header":
            self.source = _tag(attributes.get("srclang", ""))
        elif name == "tu":
            self._line = self._parser.CurrentLineNumber
            self._chars = 1
            self._segments = {}
        elif name == "tuv":
            self._codes = 0
            self._language = _tag(attributes.get("xml:lang") or attributes.get("lang", ""))
            if not self._language:
                self._refuse('this <tuv> has no language. Add one, as in xml:lang="en".')
            if self._language in self._segments:
                self._language = ""  # an alternative translation
            else:
                self._segments[self._language] = []

    def _text(self, text: str) -> None:
        if self._language not in self._segments:
            return
        if "seg" in self._open and _CODES.isdisjoint(self._open):
            self._segments[self._language].append(text)
            self._chars += len(text)
        elif "seg" in self._open and self._keeps_codes:
            self._code.append(text)

    def _end(self, _: str) -> None:
        name = self._open.pop()
        if name in _CODES and self._keeps_codes and _CODES.isdisjoint(self._open):
            self._end_code(name)
        elif name == "tu":
            self._end_unit()

    def _end_code(self, name: str) -> None:
        self._codes += 1
        native = "".join(self._code)
        self._code.clear()
        by_position = as_placeholder(native, self._codes)
        if not self._matches_codes:
            self._text(by_position)
        elif self._language in self._segments and "seg" in self._open:
            stated = self._code_attributes
            self._segments[self._language].append(
                Code(name, native, stated.get("x"), stated.get("i"))
            )
            self._chars += len(by_position)

    def _end_unit(self) -> None:
        cells = dict(zip(self._segments, numbered(list(self._segments.values())), strict=True))
        for tag in self._segments:
            language = _language(tag)
            if language in cells and language != tag and len(self.told_apart) < MOST_COLUMNS:
                self.told_apart.add(language)
            cells.setdefault(language, cells[tag])
        self._done.append(Row(self._line, self._chars, cells))
        self._segments = {}
        self._language = ""

    def _doctype(self, _name: str, _system: object, _public: object, has_own_rules: bool) -> None:
        if has_own_rules:
            self._refuse("its DOCTYPE has declarations, and no entity is expanded. Remove it.")

    def _entity(self, name: str, _is_parameter: bool) -> None:
        self._refuse(f"the entity &{name[:40]}; is not expanded. Write the character itself.")

    def _refuse(self, message: str) -> NoReturn:
        raise fault(self._path, self._parser.CurrentLineNumber, message)


def _with_blanks_moved(start: str) -> str:
    """XML allows nothing before its declaration. Blanks go after it, which keeps line numbers."""
    rest = start.lstrip()
    if not rest:
        return start
    blanks = start[: len(start) - len(rest)]
    return rest.replace(">", f">{blanks}", 1)


def _language(tag: str) -> str:
    """Return a language tag without its region."""
    return tag.partition("-")[0]


def _tag(language: str) -> str:
    """Normalise a language tag, as in `pt_BR` to `pt-br`."""
    return language.strip().lower().replace("_", "-")
