"""What CSV, TSV and worksheets share: rows of numbered columns, and which cells are to fill."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple, Protocol

from scrimp.errors import InputError
from scrimp.text.documents.formats.tables._target import Wanted, target_key
from scrimp.text.tabular._delimited import Form
from scrimp.text.tabular._rows import JOIN, MOST_COLUMNS, cell_of


class GridRow(NamedTuple):
    line: int  # in the input, where it starts
    number: int  # as a spreadsheet counts rows
    texts: dict[int, str]  # by column from 1, with their own spaces; no empty ones

    @property
    def filled(self) -> dict[str, str]:
        """The cells that are not blank, by their columns' keys."""
        return {str(n): text.strip() for n, text in self.texts.items() if not text.isspace()}


class Grid(Protocol):
    where: str  # the file, and any sheet, for messages
    form: Form
    source: str  # the key of the column to translate
    is_typed: bool  # whether it tells text from formulas

    def rows(self) -> Iterator[GridRow]: ...


class Plan:
    """The column of a grid that takes the translations, and what each row needs in it."""

    def __init__(self, grid: Grid, wanted: Wanted) -> None:
        self._form = grid.form
        self._source = grid.source
        filled: Counter[str] = Counter()
        for row in grid.rows():
            if self.is_in_body(row):
                filled.update(row.filled.keys())
        self._used = {int(key) for key in (*filled, *grid.form.headings)}
        width = max({grid.form.width, *self._used})
        labels = {str(n): grid.form.headings.get(str(n), "") for n in range(1, width + 1)}
        key = target_key(grid.where, labels, filled, grid.source, wanted)
        self.column = int(key) if key else self._new_column(wanted)
        self.is_new = self.is_empty(self.column)
        self.label = wanted.label if self.is_new else labels[str(self.column)]

    def is_empty(self, column: int) -> bool:
        return column not in self._used

    def is_header(self, row: GridRow) -> bool:
        if row.line < self._form.start:
            return bool(self._form.header) and row.line == self._form.start - 1
        return self._form.is_header(row.filled)

    def is_in_body(self, row: GridRow) -> bool:
        return row.line >= self._form.start and not self.is_header(row)

    def is_in_table(self, row: GridRow) -> bool:
        return row.line >= self._form.start or self.is_header(row)

    def needs_label(self, row: GridRow) -> bool:
        return self.is_new and self.is_header(row)

    def untranslated(self, row: GridRow) -> str:
        """Return a row's source if its target is blank, and otherwise nothing."""
        if not self.is_in_body(row) or row.texts.get(self.column, "").strip():
            return ""
        return cell_of(row.filled, self._source)

    def _new_column(self, wanted: Wanted) -> int:
        """Return the column whose number was given, or the first empty one after the source."""
        if wanted.name and wanted.name.isdecimal():
            if not 1 <= float(wanted.name) <= MOST_COLUMNS:
                raise InputError(f"--columns takes numbers from 1 to {MOST_COLUMNS:,}. Correct it.")
            return int(wanted.name)
        column = 1 + max(map(int, self._source.split(JOIN)))
        while not self.is_empty(column):
            column += 1
        return column
