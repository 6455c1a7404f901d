"""Splicing translations into the XML of one worksheet."""

import logging
from collections.abc import Iterator
from typing import NamedTuple

from scrimp.errors import InputError
from scrimp.text._reading import fault
from scrimp.text.documents.formats._document import Message
from scrimp.text.documents.formats.tables._grids import Plan
from scrimp.text.documents.formats.tables._room import Room
from scrimp.text.documents.formats.tables._sheet_cells import cell_xml, require_fit
from scrimp.text.documents.formats.tables._sheet_grids import SheetGrid, grid_row
from scrimp.text.documents.formats.tables._target import Wanted
from scrimp.text.tabular._cell_values import is_formula
from scrimp.text.tabular._rows import JOIN
from scrimp.text.tabular._workbook import LAST_COLUMN, Merges, SheetRow
from scrimp.text.tabular._xml_parts import elements, first_element, is_utf16, may_have

_log = logging.getLogger("scrimp")


class _Slot(NamedTuple):
    """The bytes that a new cell replaces: an empty cell's, or none."""

    start: int
    end: int
    row: int
    style: int
    prefix: str
    is_label: bool


class SheetEdit:
    """Finds the place of each new cell, so that what cannot be written is known beforehand."""

    def __init__(self, grid: SheetGrid, wanted: Wanted, room: Room) -> None:
        self.worksheet = grid.worksheet
        if is_utf16(self.worksheet.data):
            raise InputError(f"{grid.where} is stored as UTF-16. Save the workbook again.")
        self.plan = Plan(grid, wanted)
        self._column = self.plan.column
        if self.plan.is_new:
            self._column = self._free_column(grid)
        self._column_style = self._style_of_column()
        self._slots: list[_Slot] = []
        self.messages: list[Message] = []
        self._find_slots(grid, room)
        self._dimension = self._widened_dimension()

    def parts(self, translations: Iterator[str]) -> Iterator[bytes]:
        """Yield the sheet's XML, and take one of `translations` for each message."""
        data = self.worksheet.data
        at = 0
        if self._dimension:
            start, at, dimension = self._dimension
            yield data[:start] + dimension
        for slot in self._slots:
            text = self.plan.label if slot.is_label else next(translations)
            require_fit(text, "the translation", self.worksheet.where, slot.row)
            address = self.worksheet.address(slot.row, self._column)
            yield data[at : slot.start] + cell_xml(text, address, slot.style, slot.prefix)
            at = slot.end
        yield data[at:]

    def _free_column(self, grid: SheetGrid) -> int:
        """A column that only looks empty, as it lies under a merged heading, is passed over."""
        merges = Merges(self.worksheet.merged)
        top = next(row for row in grid.rows() if self.plan.is_in_table(row) and row.texts)
        for column in range(self.plan.column, LAST_COLUMN + 1):
            if self.plan.is_empty(column) and not merges.hide(top.number, column):
                return column
        raise fault(grid.where, top.number, "no column is free. Add one for the translations.")

    def _find_slots(self, grid: SheetGrid, room: Room) -> None:
        merges = Merges(self.worksheet.merged)
        sources = [int(key) for key in grid.source.split(JOIN)]
        merged_rows = []
        formula_rows = []
        for row in self.worksheet.rows():
            texts = grid_row(row)
            if self.plan.is_in_body(texts):
                grid.require_values(row, sources)
            source = self.plan.untranslated(texts)
            if not source and not self.plan.needs_label(texts):
                continue
            if merges.hide(row.number, self._column):
                merged_rows.append(row.number)
            elif self._column in row.cells and is_formula(row.cells[self._column]):
                formula_rows.append(row.number)
            else:
                self._slots.append(self._slot(row, is_label=not source))
                if source:
                    require_fit(source, "the text", grid.where, row.number)
                    room.take(len(source))
                    self.messages.append(Message(row.number, source))
        self._tell(merged_rows, "is merged into another. Unmerge it")
        self._tell(formula_rows, "has a formula. Remove it")

    def _tell(self, rows: list[int], reason: str) -> None:
        if rows:
            word = "row" if len(rows) == 1 else "rows"
            _log.warning(
                f"{self.worksheet.where}, {word} {', '.join(map(str, rows))}: the cell for the "
                f"translation {reason} to have the text translated."
            )

    def _slot(self, row: SheetRow, *, is_label: bool) -> _Slot:
        prefix = row.element.prefix
        empty = row.cells.get(self._column)
        if empty:
            style = int(empty.attributes.get("s") or 0)
            return _Slot(empty.start, empty.end, row.number, style, prefix, is_label)
        before = [cell.end for column, cell in row.cells.items() if column < self._column]
        at = before[-1] if before else row.element.children[0].start
        style = self._column_style
        if row.element.attributes.get("customFormat") in ("1", "true"):
            style = int(row.element.attributes.get("s") or 0)
        return _Slot(at, at, row.number, style, prefix, is_label)

    def _style_of_column(self) -> int:
        """A cell that is not in the file is shown in its column's style, which it has to keep."""
        if not may_have(self.worksheet.data, "cols"):
            return 0
        for columns in elements(self.worksheet.data, "cols", "col"):
            if int(columns.attributes["min"]) <= self._column <= int(columns.attributes["max"]):
                return int(columns.attributes.get("style") or 0)
        return 0

    def _widened_dimension(self) -> tuple[int, int, bytes] | None:
        """Some readers pass over the cells outside the range that a sheet says it has."""
        stated = first_element(self.worksheet.data, "worksheet", "dimension")
        if not stated or not self._slots or stated.start > self._slots[0].start:
            return None
        left, top, right, bottom = self.worksheet.range_of(stated.attributes["ref"])
        if left <= self._column <= right:
            return None
        first = self.worksheet.address(top, min(left, self._column))
        last = self.worksheet.address(bottom, max(right, self._column))
        dimension = f'<{stated.prefix}dimension ref="{first}:{last}"/>'
        return stated.start, stated.end, dimension.encode()
