"""Reading TSV and CSV, as spreadsheets, dataframes and corpora write them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import dropwhile, pairwise
from pathlib import Path

from scrimp.errors import InputError
from scrimp.text._reading import fault, read_lines
from scrimp.text._whole_files import parsed_workbook
from scrimp.text.tabular._dialects import (
    DELIMITERS,
    Dialect,
    Record,
    quotes_its_cells,
    share_in_prose,
    sniffed,
    usual_width,
)
from scrimp.text.tabular._labels import is_label
from scrimp.text.tabular._rows import SAMPLE_CHARS, SAMPLE_ROWS, Row, Sheet, sampled

_TITLE_ROWS = 8
_MOST_CELLS = 2**21
_EXCELS_HINT = re.compile(r'"?sep=([\t;|,:])\W*')


@dataclass(frozen=True)
class Form:
    """The structure of a delimited file: its dialect, header and number of columns."""

    dialect: Dialect
    start: int  # the first line after any title and header
    header: tuple[str, ...]
    width: int
    may_be_prose: bool  # whether whole lines could be sentences


def form_of(path: Path, encoding: str, usual: str, names: Sequence[str]) -> Form:
    """Detect the dialect, title, header and width of a delimited file.

    `usual` is the delimiter that the file's suffix suggests. A row that contains all the `names` is
    the header.
    """
    head, chars, delimiters, start = [], 0, DELIMITERS, 1
    for line in _lines(path, encoding):
        head.append(line)
        if (chars := chars + len(line)) >= SAMPLE_CHARS or len(head) == SAMPLE_ROWS:
            break
    if head and (stated := _EXCELS_HINT.fullmatch(head[0])):
        delimiters, head[0], start = stated[1], "", 2
    is_workbook = _is_workbook(path)
    dialect = Dialect("\t", quoted=False) if is_workbook else sniffed(path, head, delimiters, usual)
    if dialect.delimiter == "\t" and not is_workbook:
        width = usual_width(dialect.readable(path, head))
        dialect = Dialect("\t", quotes_its_cells(_lines(path, encoding), width))

    records = dialect.readable(path, head)
    if (place := _header_index(records, names)) is None:
        body = _below_title(records, dialect)
        width, start = usual_width(body), body[0].line if body is not records else start
        prose = dialect.delimiter != "\t" and share_in_prose(dialect.delimiter, head) > 0.9
        return Form(dialect, start, (), width, prose or width < 2)
    header, body = records[place].cells, records[place + 1 :]
    width = max(usual_width(body), min(2, len(header)))
    if len(header) == width - 1 and body[0].cells[-1]:  # R writes no heading for row names
        header = ["", *header]
    return Form(dialect, records[place].line + 1, tuple(header), width, width < 2)


def read_delimited(path: Path, encoding: str, form: Form) -> Sheet:
    """Open a delimited file of a known `form`. A row with too many cells is an error."""
    keys, dialect = [str(number) for number in range(1, form.width + 1)], form.dialect
    # With two columns or with tabs, extra empty cells cannot mean that a row's cells have shifted.
    may_trail = form.width == 2 or dialect.delimiter == "\t"

    def rows() -> Iterator[Row]:
        records = dialect.records(path, _lines(path, encoding))
        for line, chars, cells in dropwhile(lambda record: record.line < form.start, records):
            if form.header and tuple(cells) == form.header:  # concatenated files repeat the header
                continue
            extra = cells[form.width :]
            if any(extra) or (extra and not may_trail and any(cells)):
                raise fault(path, line, _too_many_cells(len(cells), form, path))
            yield Row(line, chars, dict(zip(keys, cells, strict=False)) if any(cells) else {})

    labels = dict.fromkeys(keys, "") | dict(zip(keys, form.header, strict=False))
    return Sheet(labels, *sampled(rows()))


def _is_workbook(path: Path) -> bool:
    return path.suffix.lower() == ".xlsx"


def _lines(path: Path, encoding: str) -> Iterator[str]:
    """Yield a file's lines. A workbook's first sheet comes as TSV, with a line for each row."""
    if not _is_workbook(path):
        yield from read_lines(path, encoding)
        return
    sheet = parsed_workbook(path, data_only=True).worksheets[0]
    if sheet.max_row * sheet.max_column > _MOST_CELLS:
        raise InputError(f"{path} spans over {_MOST_CELLS:,} cells. Save its text as CSV.")
    for row in sheet.iter_rows(min_row=1, min_col=1, values_only=True):
        yield "\t".join("" if cell is None else str(cell).replace("\t", " ") for cell in row)


def _header_index(records: list[Record], names: Sequence[str]) -> int | None:
    """Return the index of the header among the first records, or None if there is no header."""
    wanted = {name.casefold() for name in names if not name.isdecimal()}
    for place, record in enumerate(records[:_TITLE_ROWS]):
        if wanted and wanted <= {cell.casefold() for cell in record.cells}:
            return place
    for place, record in enumerate(records[:_TITLE_ROWS]):
        below = records[place + 1 : place + 21]
        if _is_header(record, below):
            return place
        is_title = len(record.filled) < 2 or _is_followed_by_a_gap(record, below) or not place
        if not is_title:
            break
    return None


def _is_header(record: Record, below: list[Record]) -> bool:
    """Return whether `record` is a header.

    Two cells that read as column names are enough. So is one, if the rows below are sentences and
    this row is not.
    """
    cells, following = record.filled, set(below[0].cells if below else ())
    if len(cells) < 2:
        return False
    labels = len({cell for cell in cells if is_label(cell) and cell not in following})
    numbered = cells == [str(number) for number in range(len(cells))]  # a dataframe's default
    wordy = sum(max(cell.count(" ") for cell in each.cells) > 1 for each in below)
    stands_out = wordy > len(below) / 2 and max(map(len, cells)) < 25
    strong = any(is_label(cell) and (len(cell) > 3 or not cell.istitle()) for cell in cells)
    return labels > 1 or ((strong or numbered) and stands_out and len(below) > 1)


def _below_title(records: list[Record], dialect: Dialect) -> list[Record]:
    """Return the records after any title, in a file that has no header.

    A title differs from a pair with a missing side by a blank row after it or a lack of commas.
    """
    for place, (record, after) in enumerate(pairwise(records[:_TITLE_ROWS]), start=1):
        if len(record.filled) > 1:
            break
        bare = len(record.cells) == 1 and dialect.delimiter != "\t"  # editors trim tabs
        if (bare or _is_followed_by_a_gap(record, [after])) and len(after.filled) > 1:
            return records[place:]
    return records


def _is_followed_by_a_gap(record: Record, below: list[Record]) -> bool:
    """Return whether a blank row lies between `record` and the first record `below` it."""
    last_line = record.line + sum(cell.count("\n") for cell in record.cells)
    return bool(below) and below[0].line > last_line + 1


def _too_many_cells(found: int, form: Form, path: Path) -> str:
    """Return the error message for a row that has more cells than the others."""
    delimiter = form.dialect.delimiter
    fix = "Remove the stray tab" if delimiter == "\t" else f"Quote cells that have a {delimiter!r}"
    return (
        f"this row has {found} cells where the others have {form.width}, so its columns are "
        f"ambiguous. {fix}. If each line is one sentence, give it as text:{path}."
    )
