"""A table that comes back with its translations in the target language's column."""

import csv
import io
import json
import re
from pathlib import Path
from typing import Any

from scrimp.errors import InputError
from scrimp.text._encoding import uncompressed_name
from scrimp.text._sources import UNNAMED, Direction, Reading
from scrimp.text._whole_files import library, parsed_workbook, whole_text
from scrimp.text.documents.formats._document import Message, encoded_like
from scrimp.text.tabular._columns import find_all
from scrimp.text.tabular._labels import side_of
from scrimp.text.tabular._rows import JOIN, cell_of

GRIDS, JSON_LINES = (".csv", ".tsv", ".tab", ".xlsx"), (".jsonl", ".ndjson", ".json")


class Table:
    """Blank cells of the target's column are filled. If there is no such column, one is added."""

    def __init__(self, path: Path, reading: Reading, direction: Direction, output: Path) -> None:
        self._path, self._encoding = path, reading.encoding
        self._kinds = suffix_of(path), suffix_of(output)
        if not any({*self._kinds} <= {*family} for family in (GRIDS, JSON_LINES)):
            raise InputError(
                f"{path} cannot be written as {self._kinds[1]}. Give --output the same suffix, or "
                ".txt for the translations alone."
            )
        self._file = reading.table(path, reading.columns[:1], direction[:1], count=1)
        (self._source,), sheet = self._file.layout().keys, self._file.sheet()
        named = [
            key
            for key in find_all(sheet, reading.columns[1:] or direction[1:])
            if key != self._source
        ]
        by_role = [
            key
            for key, label in sheet.labels.items()
            if side_of(label) == 1 and key != self._source
        ]
        self._target = next(
            iter(named or (by_role if len(by_role) == 1 and not reading.columns[1:] else ())), None
        )
        self._label = (
            *reading.columns[1:],
            "translation" if direction[1] in UNNAMED else direction[1],
        )[0]
        self._untranslated = {  # by the row's index, as rows of an array can share a line
            index: Message(row.line, text)
            for index, row in enumerate(sheet.rows)
            if (text := cell_of(row.cells, self._source)).strip()
            and not row.cells.get(self._target or "", "").strip()
        }
        self.messages = list(self._untranslated.values())

    def written(self, translations: list[str]) -> bytes:
        if self._file.is_json_array:
            return self._as_json_array(dict(zip(self._untranslated, translations, strict=True)))
        by_line = dict(zip((message.line for message in self.messages), translations, strict=True))
        if self._kinds[0] in JSON_LINES:
            return self._as_json_lines(by_line)
        form = self._file.form()
        book = parsed_workbook(self._path, rich_text=True) if self._kinds[0] == ".xlsx" else None
        rows = self._rows(book)
        column = int(self._target or 1 + max(map(len, rows.values())))
        if form.header and not self._target:
            by_line[form.start - 1] = self._label
        if book and self._kinds[1] == ".xlsx":
            for line, text in by_line.items():
                _set_text(book.worksheets[0].cell(line, column), text)
            return _saved(book)
        for line, cells in rows.items():
            if line in by_line or (line >= form.start and any(cells) and not self._target):
                cells += [""] * (column - len(cells))
                cells[column - 1] = by_line.get(line, "")
        return self._as_grid(list(rows.values()))

    def _rows(self, book: Any) -> dict[int, list[str]]:
        """Return the cells by the line on which their row starts, with their own spaces."""
        if book:
            rows = book.worksheets[0].iter_rows(min_row=1, min_col=1, values_only=True)
            return {
                n: ["" if cell is None else str(cell) for cell in row]
                for n, row in enumerate(rows, 1)
            }
        dialect, found, line = self._file.form().dialect, {}, 1
        text = io.StringIO(whole_text(self._path, self._encoding), newline="")
        quoting: Any = csv.QUOTE_MINIMAL if dialect.quoted else csv.QUOTE_NONE
        reader = csv.reader(
            text,
            delimiter=dialect.delimiter,
            quoting=quoting,
            skipinitialspace=dialect.delimiter != "\t",
        )
        try:
            for cells in reader:
                found[line], line = cells, reader.line_num + 1
        except csv.Error as error:
            raise InputError(
                f"{self._path}, line {line}: {error}. Give --output a .txt file."
            ) from None
        return found

    def _as_grid(self, rows: list[list[str]]) -> bytes:
        if self._kinds[1] == ".xlsx":
            book = library("openpyxl", self._path).Workbook()
            for line, cells in enumerate(rows, 1):
                for column, cell in enumerate(cells, 1):
                    _set_text(book.active.cell(line, column), cell)
            return _saved(book)
        dialect, is_same = self._file.form().dialect, self._kinds[0] == self._kinds[1]
        ending = "\r\n" if is_same and "\r\n" in whole_text(self._path, self._encoding) else "\n"
        text = io.StringIO(newline="")
        if is_same and not dialect.quoted:
            text.writelines(
                "\t".join(cell.replace("\t", " ") for cell in cells) + ending for cells in rows
            )
        else:
            delimiter = dialect.delimiter if is_same else "," if self._kinds[1] == ".csv" else "\t"
            csv.writer(text, delimiter=delimiter, lineterminator=ending).writerows(rows)
        return encoded_like(text.getvalue(), self._path)

    def _as_json_lines(self, by_line: dict[int, str]) -> bytes:
        lines = whole_text(self._path, self._encoding).split("\n")
        for number, text in by_line.items():
            self._fill(row := json.loads(line := lines[number - 1].removeprefix("\ufeff")), text)
            lines[number - 1] = json.dumps(row, ensure_ascii=False) + "\r" * line.endswith("\r")
        return encoded_like("\n".join(lines), self._path)

    def _as_json_array(self, by_index: dict[int, str]) -> bytes:
        rows = json.loads(original := whole_text(self._path, self._encoding))
        for index, text in by_index.items():
            self._fill(rows[index], text)
        if self._kinds[1] != ".json":
            lines = (json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
            return encoded_like("".join(lines), self._path)
        indent = re.search(r"\n([ \t]+)", original)
        written = json.dumps(rows, ensure_ascii=False, indent=indent[1] if indent else None)
        return encoded_like(written + "\n", self._path)

    def _fill(self, owner: Any, text: str) -> None:
        """Put a translation into a JSON row, beside its source if there is no place for it."""
        *parents, _ = (self._target or self._source.partition(JOIN)[0]).split(".")
        key = name = self._target.rpartition(".")[2] if self._target else self._label
        for depth, parent in enumerate(parents):
            if isinstance(owner, dict) and parent not in owner:  # the key itself has a dot
                key = ".".join([*parents[depth:], name])
                break
            owner = owner[int(parent) - 1 if isinstance(owner, list) else parent]
        if isinstance(owner, list):
            owner.append(text)
        else:
            owner[key] = text


def suffix_of(path: Path) -> str:
    return uncompressed_name(path).suffix.lower()


def _set_text(cell: Any, text: str) -> None:
    """A spreadsheet would otherwise take text that starts with = for a formula."""
    cell.value = "".join(c for c in text if c >= " " or c in "\t\n\r") or None
    cell.data_type = "s"


def _saved(book: Any) -> bytes:
    book.save(file := io.BytesIO())
    return file.getvalue()
