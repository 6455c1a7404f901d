"""A table file, and the columns that are read from it."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TypeVar, cast

from scrimp.text._decoding import uncompressed_name
from scrimp.text._reading import LANGUAGE, require_regular, shortened
from scrimp.text.tables._columns import choose, find_all, text_columns
from scrimp.text.tables._delimited import read_delimited, table_width
from scrimp.text.tables._json_lines import read_json_lines
from scrimp.text.tables._labels import language_of
from scrimp.text.tables._rows import Row, Sheet
from scrimp.text.tables._tmx import read_tmx

_STRUCTURED = {".tmx": read_tmx} | dict.fromkeys((".jsonl", ".ndjson", ".json"), read_json_lines)
_DELIMITED = (".tsv", ".tab", ".csv")
_PAIR_IN_NAME = re.compile(r"(?:^|[._])([a-z]{2})-([a-z]{2})\.")  # as in news.de-en.tsv

_Fact = TypeVar("_Fact")


def has_table_suffix(path: Path) -> bool:
    return _suffix(path) in (*_STRUCTURED, *_DELIMITED)


@dataclass(frozen=True)
class Layout:
    keys: tuple[str, ...]
    languages: tuple[str | None, ...]
    described: str


@dataclass(frozen=True)
class Table:
    path: Path
    encoding: str
    asked: tuple[str, ...]  # by --columns
    languages: tuple[str, ...]  # whose columns are taken, if it has them and none were asked for
    count: int = 2  # of columns that are read

    @property
    def is_structured(self) -> bool:
        """Whether its lines could not be sentences as they stand."""
        return _suffix(self.path) in _STRUCTURED

    def is_plain_text(self) -> bool:
        """Whether it has one sentence a line, whatever its name says."""
        return not self.is_structured and _facts(self, _width) < 2

    def layout(self) -> Layout:
        return _facts(self, _layout)

    def rows(self) -> Iterator[Row]:
        return self.sheet().rows

    def sheet(self) -> Sheet:
        if reader := _STRUCTURED.get(suffix := _suffix(self.path)):
            return reader(self.path, self.encoding)
        sheet = read_delimited(self.path, self.encoding, self.asked, tabs=suffix != ".csv")
        pair = _PAIR_IN_NAME.search(self.path.name)
        if pair and not any(sheet.labels.values()) and len(texts := text_columns(sheet)) == 2:
            sheet.labels.update(zip(texts, pair.groups(), strict=True))
        return sheet


def _suffix(path: Path) -> str:
    return uncompressed_name(path).suffix.lower()


def _facts(table: Table, finding: Callable[[Table], _Fact]) -> _Fact:
    """Settings are built many times over, so what a file's head says is kept until it changes."""
    if not table.path.is_file():
        require_regular(table.path)
        return finding(table)
    status = table.path.stat()
    version = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns
    return cast(_Fact, _remembered(table, finding, version))


@lru_cache(maxsize=4096)
def _remembered(table: Table, finding: Callable[[Table], object], _version: object) -> object:
    return finding(table)


def _width(table: Table) -> int:
    return table_width(table.path, table.encoding, tabs=_suffix(table.path) != ".csv")


def _layout(table: Table) -> Layout:
    sheet = table.sheet()
    keys = choose(table.path, sheet, table.asked, table.languages, table.count)
    labels, numbers = [sheet.labels[key] for key in keys], list(sheet.labels)
    languages = [language_of(label) for label in labels]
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
