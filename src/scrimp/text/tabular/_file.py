"""A tabular file, and the columns that are read from it."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TypeVar, cast

from scrimp.errors import InputError
from scrimp.text._encoding import suffix_of
from scrimp.text._reading import LANGUAGE, first_characters, require_regular, shortened
from scrimp.text._rules import RULES, TextRules
from scrimp.text.tabular._catalogues import read_po, read_xliff
from scrimp.text.tabular._columns import choose, find_all, text_columns
from scrimp.text.tabular._delimited import Form, form_of, is_workbook, read_delimited
from scrimp.text.tabular._json_lines import read_json_array, read_json_lines
from scrimp.text.tabular._labels import language_of
from scrimp.text.tabular._languages import CODES
from scrimp.text.tabular._rows import JOIN, Row, Sheet
from scrimp.text.tabular._tmx import read_tmx
from scrimp.text.tabular._workbook import Workbook
from scrimp.text.tabular._worksheets import Worksheets, sheets_named

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_BILINGUAL: dict[str, Callable[[Path, str, TextRules], Sheet]] = {
    ".tmx": read_tmx,
    ".po": read_po,
    ".pot": read_po,
    ".xlf": read_xliff,
    ".xliff": read_xliff,
}
_DELIMITED = (".tsv", ".tab", ".csv", ".xlsx")
# Rules 1 take these files for plain text.
LATER_SUFFIXES = (".po", ".pot", ".xlf", ".xliff", ".xlsx")
_PAIR_IN_NAME = re.compile(r"(?:^|[._])([a-z]{2})-([a-z]{2})\.")  # as in news.de-en.tsv

_Result = TypeVar("_Result")


def has_tabular_suffix(path: Path) -> bool:
    return suffix_of(path) in (*JSON_SUFFIXES, *_BILINGUAL, *_DELIMITED)


def is_read_whole(path: Path) -> bool:
    return suffix_of(path) in LATER_SUFFIXES


@dataclass(frozen=True)
class Layout:
    """The chosen columns: their keys, their languages and a description for messages."""

    keys: tuple[str, ...]
    languages: tuple[str | None, ...]
    described: str


@dataclass(frozen=True)
class TabularFile:
    """A table, a translation memory or a message catalogue, and how to choose its columns."""

    path: Path
    encoding: str
    asked: tuple[str, ...]  # the columns named by --columns
    languages: tuple[str, ...]  # columns in these languages are preferred if `asked` is empty
    count: int = 2  # the number of columns to read
    rules: TextRules = RULES
    header: bool | None = None  # whether a delimited file has one, if the user has said

    @property
    def is_structured(self) -> bool:
        """Whether the suffix means a format whose raw lines cannot be sentences."""
        return suffix_of(self.path) in (*JSON_SUFFIXES, *_BILINGUAL, ".xlsx")

    @property
    def is_json(self) -> bool:
        return suffix_of(self.path) in JSON_SUFFIXES

    @property
    def is_json_array(self) -> bool:
        """Whether the file is one array of rows. Arrays of arrays can be JSON Lines too."""
        if suffix_of(self.path) not in JSON_SUFFIXES:
            return False
        start = first_characters(self.path, self.encoding)
        if start in ("[[", "[]"):
            return suffix_of(self.path) == ".json" and self.rules.reads_arrays
        return start == "[{"

    @property
    def has_worksheets(self) -> bool:
        """Whether each of a workbook's sheets is read. Earlier rules take the first for a TSV."""
        return is_workbook(self.path) and self.rules.reads_every_sheet

    def is_plain_text(self, *, if_it_can_be: bool) -> bool:
        """Return whether the file has one sentence a line, whatever its suffix.

        With `if_it_can_be`, a file that could be either plain or tabular counts as plain.
        """
        if self.is_structured:
            is_json = suffix_of(self.path) == ".json"
            return if_it_can_be and is_json and not _cached(self, _opens_as_json)
        if self.header:
            return False
        form = self.form()
        return form.width < 2 or (if_it_can_be and form.may_be_prose and not self.asked)

    def form(self) -> Form:
        """Return the structure of a delimited file."""
        return _cached(self, _form)

    def layout(self) -> Layout:
        """Return the columns to read, which are chosen from the first rows."""
        return _cached(self, _layout)

    def rows(self) -> Iterator[Row]:
        if self.has_worksheets:
            keys = self.layout().keys
            return self.worksheets().rows(keys)
        return self.sheet().rows

    def has_asked_columns(self) -> bool:
        """Return whether a delimited file or a workbook has a header with the `asked` names."""
        if suffix_of(self.path) not in _DELIMITED:
            return False
        try:
            return len(find_all(self.sheet(), self.asked)) == len(self.asked)
        except InputError:  # as when it has no clear header, which reading it as pairs reports
            return False

    def every_sheet(self) -> Iterator[tuple[dict[str, str], Iterator[Row]]]:
        """Yield the labels and the rows of each sheet that has the `asked` columns."""
        sheet = self.sheet()
        if self.has_worksheets:
            yield from self.worksheets().whole_sheets(find_all(sheet, self.asked))
        else:
            yield sheet.labels, sheet.rows

    def worksheets(self) -> Worksheets:
        return Worksheets(Workbook(self.path), self.asked, self.languages, self.header, self.rules)

    def sheet(self) -> Sheet:
        """Open the file."""
        suffix = suffix_of(self.path)
        if suffix in _BILINGUAL:
            return _BILINGUAL[suffix](self.path, self.encoding, self.rules)
        if self.is_json_array:
            return read_json_array(self.path, self.encoding)
        if suffix in JSON_SUFFIXES:
            return read_json_lines(self.path, self.encoding)
        if self.has_worksheets:
            sheet = self.worksheets().sheet()
        else:
            sheet = read_delimited(self.path, self.encoding, self.form())
        _label_by_name(sheet, self.path)
        return sheet


def _label_by_name(sheet: Sheet, path: Path) -> None:
    """Let a name such as `news.de-en.tsv` label two text columns, if no column has a name."""
    pair = _PAIR_IN_NAME.search(path.name)
    if not pair or any(sheet.labels.values()):
        return
    if not all(code in CODES for code in pair.groups()):
        return
    texts = text_columns(sheet)
    if len(texts) == 2:
        sheet.labels.update(zip(texts, pair.groups(), strict=True))


def _cached(file: TabularFile, inspect: Callable[[TabularFile], _Result]) -> _Result:
    """Return `inspect(file)`, cached until the file changes, as settings are built many times."""
    if not file.path.is_file():
        require_regular(file.path)
        return inspect(file)
    status = file.path.stat()
    version = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns
    return cast(_Result, _cached_by_version(file, inspect, version))


@lru_cache(maxsize=4096)
def _cached_by_version(
    file: TabularFile, inspect: Callable[[TabularFile], object], _version: object
) -> object:
    return inspect(file)


def _form(file: TabularFile) -> Form:
    usual = "," if suffix_of(file.path) == ".csv" else "\t"
    return form_of(file.path, file.encoding, usual, file.asked, file.header, file.rules)


def _code_in(label: str) -> str | None:
    """Return the last part of a label if it looks like a two-letter language code, known or not."""
    last = label.rpartition(".")[2]
    return last if re.fullmatch("[a-z]{2}", last) else None


def _opens_as_json(file: TabularFile) -> bool:
    """Return whether the first non-blank line starts a JSON object or array, or there is none."""
    return first_characters(file.path, file.encoding)[:1] in "{["


def _layout(file: TabularFile) -> Layout:
    """Choose the columns of a file, and work out their languages."""
    sheet = file.sheet()
    keys = choose(file.path, sheet, file.asked, file.languages, file.count, file.rules)
    labels = [sheet.labels.get(key, "") for key in keys]
    languages = [language_of(label) or _code_in(label) for label in labels]
    if keys == find_all(sheet, file.languages):
        languages = list(file.languages)
    elif len(keys) == 2 and languages[0] and languages[0] == languages[1]:  # as pt-BR and pt-PT
        languages = [label if re.fullmatch(LANGUAGE, label) else None for label in labels]
    names = (" + ".join(_column_name(sheet, part) for part in key.split(JOIN)) for key in keys)
    start = sheet.sample[0].line if sheet.sample else 1
    described = f"{' to '.join(names)}, from line {start}"
    if file.has_worksheets:
        described += _which_sheets(file.worksheets(), keys)
    return Layout(tuple(keys), tuple(languages), described)


def _column_name(sheet: Sheet, key: str) -> str:
    label = sheet.labels[key]
    if label:
        return repr(shortened(label))
    return f"column {list(sheet.labels).index(key) + 1}"


def _which_sheets(worksheets: Worksheets, keys: list[str]) -> str:
    tables = worksheets.having(keys)
    left_out = worksheets.left_out(tables)
    if len(tables) == 1 and not left_out:
        return ""
    described = f", in {sheets_named([table.worksheet.name for table in tables])}"
    if left_out:
        described += f", and not in {sheets_named(left_out)}"
    return described
