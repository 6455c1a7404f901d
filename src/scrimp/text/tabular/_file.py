"""A table file, and the columns that are read from it."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TypeVar, cast

from scrimp.text._encoding import uncompressed_name
from scrimp.text._reading import LANGUAGE, read_lines, require_regular, shortened
from scrimp.text.tabular._columns import choose, find_all, text_columns
from scrimp.text.tabular._delimited import Form, form_of, read_delimited
from scrimp.text.tabular._json_lines import read_json_lines
from scrimp.text.tabular._labels import language_of
from scrimp.text.tabular._languages import CODES
from scrimp.text.tabular._rows import Row, Sheet
from scrimp.text.tabular._tmx import read_tmx

_STRUCTURED = {".tmx": read_tmx} | dict.fromkeys((".jsonl", ".ndjson", ".json"), read_json_lines)
_DELIMITED = (".tsv", ".tab", ".csv")
_PAIR_IN_NAME = re.compile(r"(?:^|[._])([a-z]{2})-([a-z]{2})\.")  # as in news.de-en.tsv

_Fact = TypeVar("_Fact")


def has_tabular_suffix(path: Path) -> bool:
    return _suffix(path) in (*_STRUCTURED, *_DELIMITED)


@dataclass(frozen=True)
class Layout:
    keys: tuple[str, ...]
    languages: tuple[str | None, ...]
    described: str


@dataclass(frozen=True)
class TabularFile:
    path: Path
    encoding: str
    asked: tuple[str, ...]  # by --columns
    languages: tuple[str, ...]  # whose columns are taken, if it has them and none were asked for
    count: int = 2  # of columns that are read

    @property
    def is_structured(self) -> bool:
        """Whether its lines could not be sentences as they stand."""
        return _suffix(self.path) in _STRUCTURED

    def is_plain_text(self, *, if_it_can_be: bool) -> bool:
        """Whether it has one sentence a line, whatever its name says."""
        if self.is_structured:
            return (
                if_it_can_be and _suffix(self.path) == ".json" and not _facts(self, _opens_as_json)
            )
        form = _facts(self, _form)
        return form.width < 2 or (if_it_can_be and form.may_be_prose and not self.asked)

    def layout(self) -> Layout:
        return _facts(self, _layout)

    def rows(self) -> Iterator[Row]:
        return self.sheet().rows

    def sheet(self) -> Sheet:
        if reader := _STRUCTURED.get(_suffix(self.path)):
            return reader(self.path, self.encoding)
        sheet = read_delimited(self.path, self.encoding, _facts(self, _form))
        pair = _PAIR_IN_NAME.search(self.path.name)
        named = pair and CODES.keys() >= set(pair.groups()) and not any(sheet.labels.values())
        if pair and named and len(texts := text_columns(sheet)) == 2:
            sheet.labels.update(zip(texts, pair.groups(), strict=True))
        return sheet


def _suffix(path: Path) -> str:
    return uncompressed_name(path).suffix.lower()


def _facts(table: TabularFile, finding: Callable[[TabularFile], _Fact]) -> _Fact:
    """Settings are built many times over, so what a file's head says is kept until it changes."""
    if not table.path.is_file():
        require_regular(table.path)
        return finding(table)
    status = table.path.stat()
    version = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns
    return cast(_Fact, _remembered(table, finding, version))


@lru_cache(maxsize=4096)
def _remembered(
    table: TabularFile, finding: Callable[[TabularFile], object], _version: object
) -> object:
    return finding(table)


def _form(table: TabularFile) -> Form:
    usual = "," if _suffix(table.path) == ".csv" else "\t"
    return form_of(table.path, table.encoding, usual, table.asked)


def _code_in(label: str) -> str | None:
    """One that is not among the known ones."""
    last = label.rpartition(".")[2]
    return last if re.fullmatch("[a-z]{2}", last) else None


def _opens_as_json(table: TabularFile) -> bool:
    lines = map(str.strip, read_lines(table.path, table.encoding))
    return next(filter(None, lines), "{")[0] in "{["


def _layout(table: TabularFile) -> Layout:
    sheet = table.sheet()
    keys = choose(table.path, sheet, table.asked, table.languages, table.count)
    labels, numbers = [sheet.labels[key] for key in keys], list(sheet.labels)
    languages = [language_of(label) or _code_in(label) for label in labels]
    if keys == find_all(sheet, table.languages):
        languages = list(table.languages)
    elif len(keys) == 2 and languages[0] and languages[0] == languages[1]:  # as pt-BR and pt-PT
        languages = [label if re.fullmatch(LANGUAGE, label) else None for label in labels]
    names = (
        repr(shortened(label)) if label else f"column {numbers.index(key) + 1}"
        for key, label in zip(keys, labels, strict=True)
    )
    start = sheet.sample[0].line if sheet.sample else 1
    return Layout(tuple(keys), tuple(languages), f"{' to '.join(names)}, from line {start}")
