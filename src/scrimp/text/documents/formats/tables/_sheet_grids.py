"""The sheets of a workbook that have the column to translate."""

import logging
from collections.abc import Iterable, Iterator

from scrimp.errors import InputError
from scrimp.text._reading import fault
from scrimp.text.documents.formats.tables._grids import GridRow
from scrimp.text.tabular._cell_values import lacks_value
from scrimp.text.tabular._file import TabularFile
from scrimp.text.tabular._workbook import SheetRow, Workbook
from scrimp.text.tabular._worksheets import SheetTable, sheets_named

_log = logging.getLogger("scrimp")


class SheetGrid:
    is_typed = True

    def __init__(self, table: SheetTable) -> None:
        self.worksheet = table.worksheet
        self.where = table.worksheet.where
        self.form = table.form
        self.source = table.keys[0]

    def rows(self) -> Iterator[GridRow]:
        return map(grid_row, self.worksheet.rows())

    def require_values(self, row: SheetRow, columns: Iterable[int]) -> None:
        """Refuse a formula that would pass for a blank cell."""
        for column in columns:
            if column in row.cells and lacks_value(row.cells[column]):
                raise fault(
                    self.where,
                    row.number,
                    f"the formula in {self.worksheet.address(row.number, column)} has no saved "
                    "value. Open the workbook in a spreadsheet, and save it.",
                )


def grid_row(row: SheetRow) -> GridRow:
    return GridRow(row.number, row.number, row.texts)


def sheet_grids(file: TabularFile) -> tuple[Workbook, list[SheetGrid]]:
    keys = file.layout().keys
    worksheets = file.worksheets()
    tables = worksheets.having(keys)
    left_out = worksheets.left_out(tables)
    if left_out:
        _log.warning(f"{file.path}: the column to translate is not in {sheets_named(left_out)}.")
    return worksheets.book, [SheetGrid(table) for table in tables]


def only_grid(file: TabularFile) -> SheetGrid:
    """Return the one sheet to write as CSV or TSV, which have values in place of formulas."""
    _, grids = sheet_grids(file)
    if len(grids) > 1:
        names = sheets_named([grid.worksheet.name for grid in grids])
        raise InputError(
            f"{file.path} has text to translate in {names}, but CSV and TSV hold one sheet. Give "
            "--output an .xlsx file, or .txt for the translations alone."
        )
    for row in grids[0].worksheet.rows():
        grids[0].require_values(row, row.cells)
    return grids[0]
