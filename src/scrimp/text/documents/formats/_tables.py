"""A table that comes back with its translations in the target language's column."""

from pathlib import Path

from scrimp.errors import InputError
from scrimp.text._encoding import suffix_of
from scrimp.text._sources import Direction, Reading
from scrimp.text.documents.formats._document import Document
from scrimp.text.documents.formats.tables._converting import ToDelimited, ToWorkbook
from scrimp.text.documents.formats.tables._delimited import DelimitedGrid, DelimitedTable
from scrimp.text.documents.formats.tables._grids import Grid
from scrimp.text.documents.formats.tables._json_rows import JsonTable
from scrimp.text.documents.formats.tables._sheet_grids import only_grid
from scrimp.text.documents.formats.tables._target import Wanted
from scrimp.text.documents.formats.tables._workbooks import WorkbookTable
from scrimp.text.tabular._file import JSON_SUFFIXES, TabularFile

_DELIMITERS = {".csv": ",", ".tsv": "\t", ".tab": "\t"}
GRIDS = (*_DELIMITERS, ".xlsx")


class Table:
    """Blank cells of the target's column are filled. If there is no such column, one is added.

    The line of a message is its line in JSON, and otherwise its row, as a spreadsheet counts them.
    """

    def __init__(self, path: Path, reading: Reading, direction: Direction, output: Path) -> None:
        file = reading.table(path, reading.columns[:1], direction[:1], count=1)
        wanted = Wanted(next(iter(reading.columns[1:]), None), direction[1])
        self._table = _opened(file, wanted, suffix_of(output))
        self.messages = self._table.messages

    def sheet_of(self, index: int) -> str | None:
        """Return the name of a message's sheet, if its row alone could be in several."""
        if isinstance(self._table, WorkbookTable):
            return self._table.sheet_of(index)
        return None

    def written(self, translations: list[str]) -> bytes:
        return self._table.written(translations)


def _opened(file: TabularFile, wanted: Wanted, output: str) -> Document:
    """Return the table, to be written in the format of the suffix `output`."""
    given = suffix_of(file.path)
    if given in JSON_SUFFIXES and output in JSON_SUFFIXES:
        return JsonTable(file, wanted, as_lines=output != ".json")
    if given not in GRIDS or output not in GRIDS:
        raise InputError(
            f"{file.path} cannot be written as {output}. Give --output the same suffix, or .txt "
            "for the translations alone."
        )
    if given == output == ".xlsx":
        return WorkbookTable(file, wanted)
    if _DELIMITERS.get(given) == _DELIMITERS.get(output):
        return DelimitedTable(file, wanted)
    grid: Grid = only_grid(file) if given == ".xlsx" else DelimitedGrid(file)
    if output == ".xlsx":
        return ToWorkbook(file.path, grid, wanted)
    return ToDelimited(file.path, grid, wanted, _DELIMITERS[output])
