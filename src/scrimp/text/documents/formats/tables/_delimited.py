"""A CSV or TSV file that comes back as it was, but for the cells that are filled."""

import re
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from scrimp.text._whole_files import whole_text
from scrimp.text.documents.formats._document import Message, encoded_like, spliced
from scrimp.text.documents.formats.tables._csv_cells import as_text_cell
from scrimp.text.documents.formats.tables._grids import GridRow, Plan
from scrimp.text.documents.formats.tables._lines import line_ending
from scrimp.text.documents.formats.tables._room import Room
from scrimp.text.documents.formats.tables._target import Wanted
from scrimp.text.tabular._delimited import EXCELS_HINT
from scrimp.text.tabular._dialects import Dialect
from scrimp.text.tabular._file import TabularFile

_Span = tuple[int, int]
_STRAY_CR = re.compile("\r(?!\n)")


class _Change(NamedTuple):
    start: int
    end: int
    delimiters: int  # to add, where the row ends before the column
    text: str | None  # None for a translation


class DelimitedGrid:
    """The rows of a file. One pass gives each cell's text and its place."""

    is_typed = False

    def __init__(self, file: TabularFile) -> None:
        self.text = whole_text(file.path, file.encoding)
        self.where = str(file.path)
        self.form = file.form()
        self.source = file.layout().keys[0]
        deque(file.rows(), maxlen=0)  # this refuses a malformed row, as it does in training
        self._ending = line_ending(self.text)
        self._cell = _cell_pattern(self.form.dialect, self._ending)

    def rows(self) -> Iterator[GridRow]:
        return (row for row, _ in self.placed_rows())

    def placed_rows(self) -> Iterator[tuple[GridRow, dict[int, _Span]]]:
        """Yield each row with the span of each cell. Excel's `sep=` line is no row."""
        at = 0
        line = 1
        number = 0
        hint = EXCELS_HINT.fullmatch(self.text.partition(self._ending)[0])
        if hint:
            at = hint.end() + 1
            line = 2
        while at < len(self.text):
            cells = self._cells(at)
            number += 1
            # A header with no cell above the rows' names starts in the second column.
            first = 1
            if self.form.header and line == self.form.start - 1:
                first += len(self.form.header) - len(cells)
            texts = {n: self._text_of(cell) for n, cell in enumerate(cells, first) if cell[0]}
            spans = {n: cell.span() for n, cell in enumerate(cells, first)}
            yield GridRow(line, number, {n: text for n, text in texts.items() if text}), spans
            end = self.text.find(self._ending, cells[-1].end()) + 1 or len(self.text)
            line += self.text.count(self._ending, at, end)
            at = end

    def _cells(self, at: int) -> list[re.Match[str]]:
        if self.text.startswith("\ufeff", at):  # from concatenated files
            at += 1
        cells = []
        while cell := self._cell.match(self.text, at):
            cells.append(cell)
            if not self.text.startswith(self.form.dialect.delimiter, cell.end()):
                break
            at = cell.end() + 1
        return cells

    def _text_of(self, cell: re.Match[str]) -> str:
        text = cell[0]
        if cell.lastindex:  # it is quoted
            text = cell[1].replace('""', '"')
        meaning = "\n" if self._ending == "\r" else " "
        return _STRAY_CR.sub(meaning, text)


class DelimitedTable:
    def __init__(self, file: TabularFile, wanted: Wanted) -> None:
        self._path = file.path
        self._grid = DelimitedGrid(file)
        self._changes: list[_Change] = []
        self.messages: list[Message] = []
        plan = Plan(self._grid, wanted)
        room = Room(file.path)
        for row, spans in self._grid.placed_rows():
            change = _change_in(spans, plan.column)
            source = plan.untranslated(row)
            if source:
                self.messages.append(Message(row.number, source))
            elif plan.needs_label(row):
                change = change._replace(text=plan.label)
            elif plan.is_new and plan.is_in_body(row) and _is_short(row, spans, plan.column):
                change = change._replace(text="")  # so that it stays as wide as the others
            else:
                continue
            room.take(change.delimiters)
            self._changes.append(change)

    def written(self, translations: list[str]) -> bytes:
        dialect = self._grid.form.dialect
        remaining = iter(translations)
        changes = []
        for start, end, delimiters, text in self._changes:
            if text is None:
                text = next(remaining)
            cell = as_text_cell(text, dialect)
            changes.append((start, end, dialect.delimiter * delimiters + cell))
        return encoded_like(spliced(self._grid.text, changes), self._path)


def _cell_pattern(dialect: Dialect, ending: str) -> re.Pattern[str]:
    """Return a pattern for one cell, with a group for what is inside its quotes.

    As in training, a CR that ends no line counts as a space. Those at a row's end are in no cell.
    """
    delimiter = re.escape(dialect.delimiter)
    if ending == "\r":
        bare = f"[^{delimiter}\r]*+"
        space = " "
    else:
        bare = rf"(?:[^{delimiter}\r\n]++|\r++(?!\n|\Z))*+"
        space = "[ \r]"
    if not dialect.quoted:
        return re.compile(bare)
    return re.compile(f'{space}*+"((?:[^"]++|"")*+)"|{bare}')


def _change_in(spans: dict[int, _Span], column: int) -> _Change:
    if column in spans:
        return _Change(*spans[column], 0, None)
    last = max(spans)
    end = spans[last][1]
    return _Change(end, end, column - last, None)


def _is_short(row: GridRow, spans: dict[int, _Span], column: int) -> bool:
    """Return whether a row that is not just a blank line ends before `column`."""
    return column not in spans and (bool(row.filled) or len(spans) > 1)
