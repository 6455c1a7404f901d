"""TSV and CSV, as spreadsheets, dataframes and corpora write them."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from scrimp.errors import InputError
from scrimp.text._reading import LONGEST_LINE, read_lines
from scrimp.text.tables._labels import is_label
from scrimp.text.tables._rows import (
    MOST_COLUMNS,
    SAMPLE_CHARS,
    SAMPLE_ROWS,
    Row,
    Sheet,
    fault,
    sampled,
)

_DELIMITERS = "\t;|,"  # the least likely to be in a sentence comes first, and wins a tie
_TITLE_ROWS = 10
_QUOTED = re.compile(r'"((?:[^"]|"")*+)"')


class _Record(NamedTuple):
    line: int
    chars: int
    cells: list[str]  # without the empty ones at the end

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


@dataclass(frozen=True)
class _Dialect:
    delimiter: str
    # Most TSV takes quotes literally. A quote that opened a cell there would swallow later rows.
    literal: bool = False
    always_quoted: bool = False

    def records(self, path: Path, lines: Iterable[str]) -> Iterator[_Record]:
        for line, chars, cells in self._split(path, lines):
            if len(cells) > MOST_COLUMNS:
                raise fault(path, line, f"there are over {MOST_COLUMNS:,} columns. Remove some.")
            cells = [cell.strip() for cell in cells]
            while cells and not cells[-1]:
                cells.pop()
            yield _Record(line, chars, cells)

    def _split(self, path: Path, lines: Iterable[str]) -> Iterator[tuple[int, int, list[str]]]:
        if self.literal:
            for number, line in enumerate(lines, start=1):
                yield number, len(line), list(map(self._unquoted, line.split(self.delimiter)))
            return
        start, chars = 1, 0

        def bounded() -> Iterator[str]:
            nonlocal chars
            for line in lines:
                if (chars := chars + len(line) + 1) > LONGEST_LINE + 1:
                    raise csv.Error(f"the row is longer than {LONGEST_LINE:,} characters")
                yield line.replace("\r", " ").rstrip(" ") + "\n"

        reader = csv.reader(bounded(), delimiter=self.delimiter, skipinitialspace=True, strict=True)
        try:
            for cells in reader:
                yield start, chars, cells
                start, chars = reader.line_num + 1, 0
        except csv.Error as error:
            way_out = 'Close each quote, and write "" for a quote inside a quoted cell.'
            raise fault(path, start, f"this row is not CSV ({error}). {way_out}") from None

    def _unquoted(self, cell: str) -> str:
        quoted = cell.startswith('"') and _QUOTED.fullmatch(cell)
        if quoted and (self.always_quoted or '""' in quoted[1] or not quoted[1]):
            return quoted[1].replace('""', '"')
        return cell


def read_delimited(path: Path, encoding: str, names: Sequence[str], *, tabs: bool) -> Sheet:
    """A row that has all the `names` is the header. With `tabs`, those are the likely delimiter."""
    lines = read_lines(path, encoding)
    head, dialect = _opening(path, lines, tabs=tabs)
    first = _readable(dialect, path, head)
    start, header = _header(first, names)
    width = max(len(header), _usual_width([each for each in first if each.line >= start]))
    keys = [str(number) for number in range(1, width + 1)]

    def rows() -> Iterator[Row]:
        for line, chars, cells in dialect.records(path, chain(head, lines)):
            if line < start or not cells or cells == header:  # joined files repeat their header
                continue
            if len(cells) > width:
                raise fault(path, line, _too_many(len(cells), width, dialect, path))
            if dialect.literal and len(cells) < width and _opens_a_quote(cells[-1]):
                raise fault(path, line, "a quoted cell seems to go on in the next line. Join them.")
            yield Row(line, chars, dict(zip(keys, cells, strict=False)))

    return Sheet(dict.fromkeys(keys, "") | dict(zip(keys, header, strict=False)), *sampled(rows()))


def table_width(path: Path, encoding: str, *, tabs: bool) -> int:
    head, dialect = _opening(path, read_lines(path, encoding), tabs=tabs)
    return _usual_width(_readable(dialect, path, head))


def _opening(path: Path, lines: Iterator[str], *, tabs: bool) -> tuple[list[str], _Dialect]:
    head, chars, delimiters = [], 0, _DELIMITERS
    for line in lines:
        head.append(line)
        if (chars := chars + len(line)) >= SAMPLE_CHARS or len(head) == SAMPLE_ROWS:
            break
    if head and (stated := re.fullmatch(r'"?sep=([\t;|,:])\W*', head[0])):  # Excel's hint
        delimiters, head[0] = stated[1], ""
    return head, _sniffed(path, head, delimiters, tabs=tabs)


def _sniffed(path: Path, head: list[str], delimiters: str, *, tabs: bool) -> _Dialect:
    """The way to cut these lines that gives the most of them one number of cells, above one.

    `csv.Sniffer` goes by how often a character occurs, and takes the commas of prose for columns.
    """
    cells = [cell for line in head for cell in line.split("\t") if cell]
    quoted = sum(bool(_QUOTED.fullmatch(cell)) for cell in cells) > 0.9 * len(cells)
    dialects = [_Dialect(each) for each in delimiters]
    if "\t" in delimiters:
        dialects.insert(0, _Dialect("\t", literal=True, always_quoted=quoted))
    text = "\n".join(head)

    def fitness(dialect: _Dialect) -> float:
        records = [each for each in _readable(dialect, path, head) if each.cells]
        width = _usual_width(records)
        if width < 2:
            return 0
        share = sum(1 < len(each.cells) <= width for each in records) / max(1, len(records))
        reached = (records[-1].line + 1) / len(head)  # less than all, if a row cannot be read
        in_prose = text.count(f"{dialect.delimiter} ") / text.count(dialect.delimiter)
        if dialect.delimiter == "\t":
            return share * min(1, 0.5 + reached) + 0.3
        return share * min(1, 0.5 + reached) - (1 if tabs else 0.4) * in_prose

    best = max(dialects, key=fitness)
    return best if fitness(best) > 0 else _Dialect(",") if not tabs else dialects[0]


def _readable(dialect: _Dialect, path: Path, head: list[str]) -> list[_Record]:
    """The records up to any that is broken, or cut short by the end of the sample."""
    records: list[_Record] = []
    with suppress(InputError):
        records.extend(dialect.records(path, head))
    return records


def _usual_width(records: list[_Record]) -> int:
    counts = Counter(len(each.cells) for each in records if each.cells)
    if not counts:
        return 0
    if sum(count for width, count in counts.items() if width > 1) < counts[1]:
        return 1
    return min((w for w in counts if w > 1), key=lambda width: (-counts[width], width))


def _header(records: list[_Record], names: Sequence[str]) -> tuple[int, list[str]]:
    """The line at which the data start, and the names of the columns, if a row has them."""
    top = [each for each in records[:_TITLE_ROWS] if each.filled > 1]
    wanted = {name.casefold() for name in names if not name.isdecimal()}
    for index, record in enumerate(top[:3]):
        cells = [cell for cell in record.cells if cell]
        below = next(islice(top, index + 1, None), record)
        labels = sum(map(is_label, cells))
        numbered = any(
            b.isdecimal() and not a.isdecimal()
            for a, b in zip(record.cells, below.cells, strict=False)
        )
        named = bool(wanted) and wanted <= {cell.casefold() for cell in cells}
        if named or labels >= 2 or (numbered and labels):
            return record.line + 1, record.cells
        if record.filled >= below.filled and below.line == record.line + 1:
            break  # a title is narrower than what follows it, or stands apart
    return (top[0].line if top else 1), []


def _opens_a_quote(cell: str) -> bool:
    return cell.startswith('"') and cell.count('"') % 2 == 1


def _too_many(found: int, width: int, dialect: _Dialect, path: Path) -> str:
    mend = (
        "Remove the stray tab"
        if dialect.literal
        else f"Quote cells that have a {dialect.delimiter!r}"
    )
    return (
        f"this row has {found} cells where the others have {width}, so its sides cannot be told. "
        f"{mend}. If each line is one sentence, name its language, as in en:{path}."
    )
