"""Reading examples from tabular files, a row at a time."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

from scrimp.errors import InputError
from scrimp.text._sources import FileName, Reading
from scrimp.text.conversations._example import Example
from scrimp.text.conversations._shapes import (
    ANSWERS,
    CONVERSATIONS,
    PROMPTS,
    example_of,
    is_a_known_shape,
)
from scrimp.text.tabular._file import TabularFile, has_tabular_suffix
from scrimp.text.tabular._json_lines import json_values

# A header is found by the names in it, which also tells it from a title above it.
_HEADERS = [
    *((name,) for name in CONVERSATIONS),
    *product((*PROMPTS, "input"), ANSWERS),
    ("text",),
]


def holds_examples(name: FileName, reading: Reading) -> bool:
    """Return whether a file's first row is a conversation or the like, and not a pair."""
    path = _path(name)
    if reading.columns or not has_tabular_suffix(path) or not path.exists():
        return False
    table = reading.table(path, (), (), 1)
    if not table.is_json:
        return _with_header(table) is not None
    for _, row in _rows(table):
        if isinstance(row, list):
            return any(isinstance(item, dict) for item in row)
        return isinstance(row, dict) and is_a_known_shape(row)
    return True  # an empty file is reported as having no example


def read_examples(names: Sequence[FileName], reading: Reading) -> Iterator[Example]:
    for path in map(_path, names):
        for origin, row in read_rows(path, reading):
            yield example_of(row, origin)


def read_rows(path: Path, reading: Reading) -> Iterator[tuple[str, object]]:
    """Yield where each row is, and its values by name."""
    if not has_tabular_suffix(path):
        raise InputError(
            f"{path} is not a tabular file, as that of the other examples is. Give JSON Lines, "
            "JSON, CSV, TSV or a workbook."
        )
    for line, row in _rows(reading.table(path, (), (), 1)):
        yield f"{path}, line {line}", row


def _rows(table: TabularFile) -> Iterator[tuple[int, object]]:
    if table.is_json:
        # A dataframe writes NaN for a missing value.
        decoder = json.JSONDecoder(parse_constant=lambda _: None)
        return json_values(table.path, table.encoding, decoder, is_array=table.is_json_array)
    headed = _with_header(table)
    if headed is None:
        raise InputError(
            f"{table.path} has no header that names messages, a prompt and its completion, or "
            "text. Add one."
        )
    return _cells(headed)


def _cells(table: TabularFile) -> Iterator[tuple[int, object]]:
    for labels, rows in table.every_sheet():
        for row in rows:
            if row.cells:
                named = {label: row.cells.get(key, "") for key, label in labels.items() if label}
                yield row.line, named


def _with_header(table: TabularFile) -> TabularFile | None:
    for names in _HEADERS:
        headed = replace(table, asked=names)
        if headed.has_asked_columns():
            return headed
    return None


def _path(name: FileName) -> Path:
    return Path(os.fspath(name)).expanduser()
