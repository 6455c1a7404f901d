"""Reading TSV and CSV, as spreadsheets, dataframes and corpora write them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import dropwhile
from pathlib import Path

from scrimp.errors import InputError
from scrimp.text._reading import fault, read_lines, shortened
from scrimp.text._rules import TextRules
from scrimp.text._whole_files import parsed_workbook
from scrimp.text.tabular._dialects import (
    DELIMITERS,
    TABS,
    Dialect,
    Record,
    quotes_its_cells,
    share_in_prose,
    sniffed,
    usual_width,
)
from scrimp.text.tabular._headers import below_title, find_header
from scrimp.text.tabular._rows import SAMPLE_CHARS, SAMPLE_ROWS, Row, Sheet, sampled

_MOST_CELLS = 2**21  # openpyxl makes an object for each cell that a sheet spans, even an empty one
_PROSE_SHARE = 0.9  # if more of its delimiters have a space after them, a file may be prose
EXCELS_HINT = re.compile(r'"?sep=([\t;|,:])\W*')


@dataclass(frozen=True)
class Form:
    """The structure of a delimited file: its dialect, header and number of columns."""

    dialect: Dialect
    start: int  # the first line after any title and header
    header: tuple[str, ...]
    width: int
    may_be_prose: bool  # whether whole lines could be sentences
    unclear: Record | None = None  # a first row that may be a header or a pair

    @cached_property
    def labels(self) -> dict[str, str]:
        """The name of each column by its key, which is its number."""
        keys = [str(number) for number in range(1, self.width + 1)]
        return dict.fromkeys(keys, "") | dict(zip(keys, self.header, strict=False))

    @cached_property
    def headings(self) -> dict[str, str]:
        """The header's cells that are not blank, even if it is wider than the rows below."""
        return {str(number): cell for number, cell in enumerate(self.header, start=1) if cell}

    def is_header(self, filled: Mapping[str, str]) -> bool:
        """Return whether a row repeats the header, as one does where two files were joined."""
        return bool(self.header) and filled == self.headings


def form_of(
    path: Path,
    encoding: str,
    usual: str,
    names: Sequence[str],
    has_header: bool | None,
    rules: TextRules,
) -> Form:
    """Detect the dialect, title, header and width of a delimited file.

    `usual` is the delimiter that the file's suffix suggests. `find_header` takes the last three.
    """
    head = _head(path, encoding)
    stated = EXCELS_HINT.fullmatch(head[0]) if head else None
    delimiters = DELIMITERS
    start = 1
    if stated:
        delimiters = stated[1]
        start = 2
        head[0] = ""
    dialect = _dialect(path, encoding, head, delimiters, usual)
    records = dialect.readable(path, head)
    place, is_unclear = find_header(records, dialect, names, has_header, rules)
    if place is None:
        body = below_title(records, dialect)
        width = usual_width(body)
        if body is not records:
            start = body[0].line
        prose = dialect.delimiter != "\t" and share_in_prose(dialect.delimiter, head) > _PROSE_SHARE
        unclear = body[0] if is_unclear else None
        return Form(dialect, start, (), width, prose or width < 2, unclear)
    header = records[place].cells
    body = records[place + 1 :]
    width = max(usual_width(body), min(2, len(header)))
    if len(header) == width - 1 and body[0].cells[-1]:  # R writes no heading for row names
        header = ["", *header]
    unclear = records[place] if is_unclear else None
    return Form(dialect, records[place].line + 1, tuple(header), width, width < 2, unclear)


def require_clear(file: Path | str, form: Form) -> None:
    if form.unclear:
        cells = " and ".join(repr(shortened(cell)) for cell in form.unclear.filled[:3])
        raise fault(
            file,
            form.unclear.line,
            f"{cells} may be a header or a pair. Say which with --header or --no-header, or put a "
            "clear header such as source and target at the top.",
        )


def read_delimited(path: Path, encoding: str, form: Form) -> Sheet:
    """Open a delimited file of a known `form`. A row with too many cells is an error."""
    require_clear(path, form)
    keys = list(form.labels)
    # With two columns or with tabs, extra empty cells cannot mean that a row's cells have shifted.
    may_trail = form.width == 2 or form.dialect.delimiter == "\t"

    def rows() -> Iterator[Row]:
        records = form.dialect.records(path, _lines(path, encoding))
        for line, chars, cells in dropwhile(lambda record: record.line < form.start, records):
            if form.header and tuple(cells) == form.header:  # concatenated files repeat the header
                continue
            extra = cells[form.width :]
            if not any(cells):
                yield Row(line, chars, {})
            elif any(extra) or (extra and not may_trail):
                raise fault(path, line, _too_many_cells(len(cells), form, path))
            else:
                yield Row(line, chars, dict(zip(keys, cells, strict=False)))

    return Sheet(dict(form.labels), *sampled(rows()))


def is_workbook(path: Path) -> bool:
    return path.suffix.lower() == ".xlsx"


def _head(path: Path, encoding: str) -> list[str]:
    head = []
    chars = 0
    for line in _lines(path, encoding):
        head.append(line)
        chars += len(line)
        if chars >= SAMPLE_CHARS or len(head) == SAMPLE_ROWS:
            break
    return head


def _dialect(path: Path, encoding: str, head: list[str], delimiters: str, usual: str) -> Dialect:
    if is_workbook(path):
        return TABS
    dialect = sniffed(path, head, delimiters, usual)
    if dialect.delimiter != "\t":
        return dialect
    width = usual_width(dialect.readable(path, head))
    return Dialect("\t", quotes_its_cells(_lines(path, encoding), width))


def _lines(path: Path, encoding: str) -> Iterator[str]:
    if is_workbook(path):
        return _first_sheet(path)
    return read_lines(path, encoding)


def _first_sheet(path: Path) -> Iterator[str]:
    """Yield a workbook's first sheet as TSV. Runs under rules 1 and 2 resume on just this text."""
    sheet = parsed_workbook(path, data_only=True).worksheets[0]
    if sheet.max_row * sheet.max_column > _MOST_CELLS:
        raise InputError(f"{path} spans over {_MOST_CELLS:,} cells. Save its text as CSV.")
    for row in sheet.iter_rows(min_row=1, min_col=1, values_only=True):
        texts = ("" if cell is None else str(cell) for cell in row)
        yield "\t".join(text.replace("\t", " ") for text in texts)


def _too_many_cells(found: int, form: Form, path: Path) -> str:
    """Return the error message for a row that has more cells than the others."""
    delimiter = form.dialect.delimiter
    fix = f"Quote cells that have a {delimiter!r}"
    if delimiter == "\t":
        fix = "Remove the stray tab"
    return (
        f"this row has {found} cells where the others have {form.width}, so its columns are "
        f"ambiguous. {fix}. If each line is one sentence, give it as text:{path}."
    )
