"""A grid that is written in another format, which keeps its cells' text and nothing else."""

import io
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from scrimp.text._reading import fault
from scrimp.text._whole_files import library
from scrimp.text.documents.formats._document import Message, encoded_like
from scrimp.text.documents.formats.tables._csv_cells import as_cell, as_text_cell
from scrimp.text.documents.formats.tables._grids import Grid, GridRow, Plan
from scrimp.text.documents.formats.tables._room import Room
from scrimp.text.documents.formats.tables._sheet_cells import cell_xml, require_fit
from scrimp.text.documents.formats.tables._target import Wanted
from scrimp.text.documents.formats.tables._workbooks import zipped
from scrimp.text.tabular._dialects import Dialect
from scrimp.text.tabular._workbook import LAST_ROW

_FIRST_SHEET = "xl/worksheets/sheet1.xml"
_NAMESPACE = "http://schemas.openxmlformats.org/spreadsheetml/2006/main"


class _Converted:
    def __init__(self, path: Path, grid: Grid, wanted: Wanted) -> None:
        self._path = path
        self._grid = grid
        self._plan = Plan(grid, wanted)
        self._width = self._plan.column
        self._height = 1
        self._filled_rows = 0
        self.messages: list[Message] = []
        room = Room(path)
        for row in self._rows():
            self._check(row)
            self._width = max(self._width, *row.texts)
            self._height = row.number
            self._filled_rows += 1
            room.take(sum(map(len, row.texts.values())))
            source = self._plan.untranslated(row)
            if source:
                self.messages.append(Message(row.number, source))

    def _check(self, row: GridRow) -> None:
        """Refuse a row that the new format cannot hold."""

    def _rows(self) -> Iterator[GridRow]:
        return (row for row in self._grid.rows() if row.texts)

    def _translated_rows(self, translations: list[str]) -> Iterator[tuple[GridRow, str | None]]:
        """Yield each row that is not empty, with any text that is new in the target's column."""
        remaining = iter(translations)
        for row in self._rows():
            if self._plan.untranslated(row):
                yield row, next(remaining)
            elif self._plan.needs_label(row):
                yield row, self._plan.label
            else:
                yield row, None


class ToDelimited(_Converted):
    def __init__(self, path: Path, grid: Grid, wanted: Wanted, delimiter: str) -> None:
        self._dialect = Dialect(delimiter)
        super().__init__(path, grid, wanted)
        Room(path).take(self._filled_rows * self._width)  # the delimiters

    def written(self, translations: list[str]) -> bytes:
        write = as_text_cell if self._grid.is_typed else as_cell
        file = io.StringIO()
        following = 1
        for row, new in self._translated_rows(translations):
            cells = [""] * self._width
            for column, text in row.texts.items():
                cells[column - 1] = write(text, self._dialect)
            if new is not None:
                cells[self._plan.column - 1] = as_text_cell(new, self._dialect)
            file.write("\n" * (row.number - following))
            file.write(self._dialect.delimiter.join(cells) + "\n")
            following = row.number + 1
        return encoded_like(file.getvalue(), self._path)


class ToWorkbook(_Converted):
    """Every cell is text. openpyxl gives the parts around the sheet, but would cut a long cell."""

    def __init__(self, path: Path, grid: Grid, wanted: Wanted) -> None:
        self._openpyxl = library("openpyxl", path)
        super().__init__(path, grid, wanted)

    def _check(self, row: GridRow) -> None:
        if row.number > LAST_ROW:
            reason = f"a workbook holds {LAST_ROW:,} rows"
            raise fault(self._path, row.line, f"{reason}. Give --output a .csv file.")
        for text in row.texts.values():
            require_fit(text, "a cell", self._grid.where, row.line)

    def written(self, translations: list[str]) -> bytes:
        empty = io.BytesIO()
        self._openpyxl.Workbook().save(empty)
        with zipfile.ZipFile(empty) as archive:
            members: dict[str, Iterable[bytes]] = {
                name: [archive.read(name)] for name in archive.namelist()
            }
        members[_FIRST_SHEET] = self._sheet(translations)
        return zipped(members)

    def _sheet(self, translations: list[str]) -> Iterator[bytes]:
        letter = self._openpyxl.utils.get_column_letter
        dimension = f'<dimension ref="A1:{letter(self._width)}{self._height}"/>'
        yield f'<worksheet xmlns="{_NAMESPACE}">{dimension}<sheetData>'.encode()
        for row, new in self._translated_rows(translations):
            texts = dict(row.texts)
            if new is not None:
                require_fit(new, "the translation", self._grid.where, row.line)
                texts[self._plan.column] = new
            cells = (cell_xml(texts[n], f"{letter(n)}{row.number}") for n in sorted(texts))
            yield b'<row r="%d">%b</row>' % (row.number, b"".join(cells))
        yield b"</sheetData></worksheet>"
