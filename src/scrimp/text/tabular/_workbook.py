"""An .xlsx workbook's sheets and cells. Only cells that are in the file take time or memory.

openpyxl makes an object for each cell of a merged range, and for each empty one that it passes.
"""

import posixpath
import zipfile
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from scrimp.text._reading import LONGEST_LINE, fault
from scrimp.text._whole_files import library, parsed_bytes, refusing_damage
from scrimp.text.tabular._cell_values import CellValues
from scrimp.text.tabular._xml_parts import Element, elements, first_element, may_have

# Excel's limits.
LAST_ROW = 2**20
LAST_COLUMN = 2**14


class Range(NamedTuple):
    left: int
    top: int
    right: int
    bottom: int


class SheetRow(NamedTuple):
    number: int
    texts: dict[int, str]  # by column from 1, for the cells that show something
    cells: dict[int, Element]  # by column, with empty ones
    element: Element


class _Link(NamedTuple):
    kind: str
    member: str


class Workbook:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.openpyxl: Any = library("openpyxl", path)
        with refusing_damage(path):
            parsed_bytes(path)
            with zipfile.ZipFile(path) as archive:
                self.members = {name: archive.read(name) for name in archive.namelist()}
            self.main = _members_of(self._links(""), "officeDocument")[0]
            links = self._links(self.main)
            self.values = CellValues(
                self.openpyxl,
                self._part(links, "sharedStrings"),
                self._part(links, "styles"),
                from_1904=self._counts_from_1904(),
            )
            self.worksheets = self._worksheets(links)

    def _links(self, member: str) -> dict[str, _Link]:
        """Return the members that `member` refers to, by their ids."""
        folder, name = posixpath.split(member)
        data = self.members[posixpath.join(folder, "_rels", f"{name}.rels")]
        links = {}
        for each in elements(data, "Relationships", "Relationship"):
            kind = each.attributes["Type"].rpartition("/")[2]
            target = posixpath.normpath(posixpath.join(folder, each.attributes["Target"]))
            links[each.attributes["Id"]] = _Link(kind, target.lstrip("/"))
        return links

    def _part(self, links: dict[str, _Link], kind: str) -> bytes:
        """Return a part that a workbook can do without."""
        found = _members_of(links, kind)
        return self.members.get(found[0], b"") if found else b""

    def _counts_from_1904(self) -> bool:
        settings = first_element(self.members[self.main], "workbook", "workbookPr")
        return settings is not None and settings.attributes.get("date1904") in ("1", "true")

    def _worksheets(self, links: dict[str, _Link]) -> list["Worksheet"]:
        found: dict[str, Worksheet] = {}
        for each in elements(self.members[self.main], "sheets", "sheet"):
            ids = [value for name, value in each.attributes.items() if name.endswith(":id")]
            link = links.get(ids[0]) if ids else None
            if link and link.kind == "worksheet":
                found[link.member] = Worksheet(self, each.attributes["name"], link.member)
        return list(found.values())


class Worksheet:
    def __init__(self, book: Workbook, name: str, member: str) -> None:
        self.name = name
        self.member = member
        self.data = book.members[member]
        self.where = f"{book.path}, sheet {name!r}"  # for messages
        self._path = book.path
        self._values = book.values
        self._addresses = book.openpyxl.utils.cell

    def rows(self) -> Iterator[SheetRow]:
        merges = Merges(self.merged)
        number = 0
        with refusing_damage(self._path):
            for row in elements(self.data, "sheetData", "row"):
                previous = number
                number = int(float(row.attributes.get("r", previous + 1)))
                if not previous < number <= LAST_ROW:
                    raise ValueError(f"row {number} is out of place")
                cells = self._cells(row)
                shown = {
                    column: cell
                    for column, cell in cells.items()
                    if cell.children and not merges.hide(number, column)
                }
                yield SheetRow(number, self._texts(number, shown), cells, row)

    @cached_property
    def merged(self) -> list[Range]:
        if not may_have(self.data, "mergeCell"):
            return []
        with refusing_damage(self._path):
            found = elements(self.data, "mergeCells", "mergeCell")
            return [self.range_of(each.attributes["ref"]) for each in found]

    def range_of(self, reference: str) -> Range:
        """Parse `A1:B2`, or a range of whole columns or rows."""
        left, top, right, bottom = self._addresses.range_boundaries(reference)
        return Range(left or 1, top or 1, right or LAST_COLUMN, bottom or LAST_ROW)

    def address(self, row: int, column: int) -> str:
        return f"{self._addresses.get_column_letter(column)}{row}"

    def _cells(self, row: Element) -> dict[int, Element]:
        cells = {}
        column = 0
        for cell in row.named("c"):
            previous = column
            address = cell.attributes.get("r")
            if address:
                _, column = self._addresses.coordinate_to_tuple(address)
            else:
                column = previous + 1
            if not previous < column <= LAST_COLUMN:
                raise ValueError(f"cell {address or column} is out of place")
            cells[column] = cell
        return cells

    def _texts(self, number: int, cells: dict[int, Element]) -> dict[int, str]:
        texts = {column: self._values.text(cell) for column, cell in cells.items()}
        if sum(map(len, texts.values())) > LONGEST_LINE:
            reason = f"this row is longer than the limit of {LONGEST_LINE:,} characters"
            raise fault(self.where, number, f"{reason}. Shorten it.")
        return {column: text for column, text in texts.items() if text}


class Merges:
    """Tells which cells lie under a merged range, for rows that are asked about in order."""

    def __init__(self, ranges: list[Range]) -> None:
        self._below = sorted(ranges, key=lambda each: -each.top)
        self._latest: list[Range | None] = []  # by column, the last range that began in it

    def hide(self, row: int, column: int) -> bool:
        while self._below and self._below[-1].top <= row:
            self._begin(self._below.pop())
        found = self._latest[column] if column < len(self._latest) else None
        if found is None or found.bottom < row:
            return False
        return (row, column) != (found.top, found.left)

    def _begin(self, merged: Range) -> None:
        self._latest += [None] * (merged.right + 1 - len(self._latest))
        self._latest[merged.left : merged.right + 1] = [merged] * (merged.right + 1 - merged.left)


def _members_of(links: dict[str, _Link], kind: str) -> list[str]:
    return [link.member for link in links.values() if link.kind == kind]
