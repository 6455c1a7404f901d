"""A workbook that comes back as it was, but for the cells that are filled.

All other parts are copied, so nothing depends on what a library knows of charts or pivot tables.
"""

import io
import zipfile
from bisect import bisect_right
from collections.abc import Iterable, Mapping
from itertools import accumulate

from scrimp.text._whole_files import refusing_damage
from scrimp.text.documents.formats.tables._room import Room
from scrimp.text.documents.formats.tables._sheet_edits import SheetEdit
from scrimp.text.documents.formats.tables._sheet_grids import sheet_grids
from scrimp.text.documents.formats.tables._target import Wanted
from scrimp.text.tabular._file import TabularFile
from scrimp.text.tabular._workbook import Workbook
from scrimp.text.tabular._xml_parts import first_element, is_utf16


class WorkbookTable:
    def __init__(self, file: TabularFile, wanted: Wanted) -> None:
        self._book, grids = sheet_grids(file)
        self._edits: list[SheetEdit] = []
        room = Room(file.path)
        with refusing_damage(file.path):
            for grid in grids:
                edit = SheetEdit(grid, wanted, room)
                self._edits.append(edit)
                if wanted.name and grid.form.header and edit.plan.label:
                    # A number in --columns may be another column in the next sheet.
                    wanted = wanted._replace(name=edit.plan.label)
            self.messages = [message for edit in self._edits for message in edit.messages]
            self._ends = list(accumulate(len(edit.messages) for edit in self._edits))
            self._main = _recalculating(self._book) if self.messages else None

    def sheet_of(self, index: int) -> str | None:
        if len(self._edits) == 1:
            return None
        return self._edits[bisect_right(self._ends, index)].worksheet.name

    def written(self, translations: list[str]) -> bytes:
        remaining = iter(translations)
        members: dict[str, Iterable[bytes]] = {
            name: [data] for name, data in self._book.members.items()
        }
        if self._main:
            members[self._book.main] = [self._main]
        for edit in self._edits:
            own = [next(remaining) for _ in edit.messages]
            members[edit.worksheet.member] = edit.parts(iter(own))
        return zipped(members)


def zipped(members: Mapping[str, Iterable[bytes]]) -> bytes:
    """Return an archive whose members are given in parts, so that none is held whole."""
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, parts in members.items():
            with archive.open(name, "w") as member:
                member.writelines(parts)
    return file.getvalue()


def _recalculating(book: Workbook) -> bytes | None:
    """Return the main part, with a request to work out the formulas when the workbook is opened.

    One that reads a filled cell, such as its length, would otherwise show its old value.
    """
    data = book.members[book.main]
    settings = first_element(data, "workbook", "calcPr")
    if not settings or "fullCalcOnLoad" in settings.attributes or is_utf16(data):
        return None
    if not any(first_element(worksheet.data, "c", "f") for worksheet in book.worksheets):
        return None
    at = settings.start + len(f"<{settings.prefix}calcPr".encode())
    return data[:at] + b' fullCalcOnLoad="1"' + data[at:]
