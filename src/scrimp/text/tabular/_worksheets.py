"""Finding the sheets of a workbook that have the columns to read."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from scrimp.errors import InputError
from scrimp.text._rules import TextRules
from scrimp.text.tabular._columns import find_all
from scrimp.text.tabular._delimited import Form, require_clear
from scrimp.text.tabular._dialects import TABS, Record
from scrimp.text.tabular._headers import below_title, find_header
from scrimp.text.tabular._rows import JOIN, SAMPLE_CHARS, SAMPLE_ROWS, Row, Sheet, cell_of, sampled
from scrimp.text.tabular._workbook import Workbook, Worksheet


class SheetTable(NamedTuple):
    """A worksheet that has the columns, and their keys in it."""

    worksheet: Worksheet
    form: Form
    keys: Sequence[str]


@dataclass(frozen=True)
class Worksheets:
    """One sheet leads: the columns are chosen in it, and then looked for in the others."""

    book: Workbook
    asked: Sequence[str]
    languages: Sequence[str]
    header: bool | None
    rules: TextRules

    def sheet(self) -> Sheet:
        """Open the leading sheet."""
        worksheet, form = self._leading()
        return Sheet(dict(form.labels), *sampled(_rows(worksheet, form)))

    def having(self, keys: Sequence[str]) -> list[SheetTable]:
        """Return each sheet that has the columns whose `keys` these are in the leading one."""
        leading = SheetTable(*self._leading(), keys)
        found = (self._like(leading, worksheet) for worksheet in self.book.worksheets)
        return [table for table in found if table]

    def left_out(self, tables: list[SheetTable]) -> list[str]:
        """Return the names of the other sheets that are not empty."""
        read = {table.worksheet for table in tables}
        return [each.name for each in self.book.worksheets if each not in read and _head(each)]

    def rows(self, keys: Sequence[str]) -> Iterator[Row]:
        """Yield the rows of every sheet that has the columns, under the leading sheet's `keys`."""
        for worksheet, form, own_keys in self.having(keys):
            following = form.start
            for row in _rows(worksheet, form):
                if len(keys) == 1:  # one line comes out for each row, so blank ones count
                    yield from (Row(line, 0, {}) for line in range(following, row.line))
                following = row.line + 1
                if not form.is_header(row.cells):
                    texts = (cell_of(row.cells, key) for key in own_keys)
                    yield row._replace(cells=dict(zip(keys, texts, strict=True)))

    def whole_sheets(self, keys: Sequence[str]) -> Iterator[tuple[dict[str, str], Iterator[Row]]]:
        """Yield the labels and the rows of every sheet that has the columns, with its others."""
        for worksheet, form, _ in self.having(keys):
            yield dict(form.labels), _rows(worksheet, form)

    def _leading(self) -> tuple[Worksheet, Form]:
        """Return the first sheet that names the columns, or else the first that is not empty."""
        names = [name for name in self.asked or self.languages if not name.isdecimal()]
        found = None
        for worksheet in self.book.worksheets:
            form = self._form(worksheet, self.asked)
            if not form:
                continue
            if not names or _keys_of(names, form):
                found = worksheet, form
                break
            found = found or (worksheet, form)
        if not found:
            raise InputError(f"{self.book.path} has no rows. Give a file with text in it.")
        worksheet, form = found
        require_clear(worksheet.where, form)
        return found

    def _like(self, leading: SheetTable, worksheet: Worksheet) -> SheetTable | None:
        """Columns are the same if they have the same names, or if as many have none."""
        if worksheet is leading.worksheet:
            return leading
        labels = leading.form.labels
        names = ["+".join(labels[part] for part in key.split(JOIN)) for key in leading.keys]
        are_named = all(names)
        form = self._form(worksheet, names if are_named else ())
        if not form:
            return None
        keys = leading.keys
        if form.labels != labels:
            keys = _keys_of(names, form)
        if not keys:
            return None
        require_clear(worksheet.where, form)
        return SheetTable(worksheet, form, keys)

    def _form(self, worksheet: Worksheet, names: Sequence[str]) -> Form | None:
        """Find a sheet's title and header. One that is empty has no form."""
        records = _head(worksheet)
        if not records:
            return None
        place, is_unclear = find_header(records, TABS, names, self.header, self.rules)
        if place is None:
            table = below_title(records, TABS)
            header = []
            start = 1 if table is records else table[0].line
        else:
            table = records[place:]
            header = table[0].cells
            start = table[0].line + 1
        width = max(len(record.cells) for record in table)
        unclear = table[0] if is_unclear else None
        return Form(TABS, start, tuple(header), width, may_be_prose=False, unclear=unclear)


def sheets_named(names: list[str]) -> str:
    """List sheets for a message."""
    word = "sheet" if len(names) == 1 else "sheets"
    return f"{word} {', '.join(map(repr, names))}"


def _keys_of(names: Sequence[str], form: Form) -> list[str]:
    """Return a key for each name, or none at all. A + joins the names of several columns."""
    labels = {key: label for key, label in form.labels.items() if label}
    sheet = Sheet(labels, [], iter(()))
    keys = []
    for name in names:
        parts = [name] if find_all(sheet, [name]) else name.split("+")
        found = find_all(sheet, parts)
        if len(found) < len(parts):
            return []
        keys.append(JOIN.join(found))
    return keys if len(set(keys)) == len(keys) else []


def _filled_rows(worksheet: Worksheet) -> Iterator[Row]:
    for row in worksheet.rows():
        cells = {
            str(column): text.strip().replace("\r\n", "\n").replace("\r", " ")
            for column, text in row.texts.items()
            if not text.isspace()
        }
        if cells:
            yield Row(row.number, sum(map(len, cells.values())) + len(cells), cells)


def _rows(worksheet: Worksheet, form: Form) -> Iterator[Row]:
    return (row for row in _filled_rows(worksheet) if row.line >= form.start)


def _head(worksheet: Worksheet) -> list[Record]:
    """Return the first rows that are not blank, each as far as its last value."""
    records = []
    chars = 0
    for row in _filled_rows(worksheet):
        width = max(map(int, row.cells))
        cells = [row.cells.get(str(column), "") for column in range(1, width + 1)]
        records.append(Record(row.line, row.chars, cells))
        chars += row.chars + width
        if chars >= SAMPLE_CHARS or len(records) == SAMPLE_ROWS:
            break
    return records
