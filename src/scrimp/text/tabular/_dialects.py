"""Splitting the lines of a TSV or CSV file into cells."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from scrimp.errors import InputError
from scrimp.text._reading import LONGEST_LINE, fault
from scrimp.text.tabular._rows import MOST_COLUMNS

DELIMITERS = "\t;|,"  # the least likely to be in a sentence comes first, and wins a tie
_PART_OF_QUOTED = re.compile(r'("?)((?:[^"]|"")*+)("?)')
# These adjust a dialect's share of rows that are of the usual width.
_TAB_BONUS = 0.3  # a tab is hardly ever part of a sentence
_PROSE_PENALTY = 0.4  # for a delimiter that is always followed by a space
_PROSE_PENALTY_IN_TSV = 1  # where the suffix speaks against that delimiter too


class Record(NamedTuple):
    """One row's first line number, size in characters and cells."""

    line: int
    chars: int
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]


@dataclass(frozen=True)
class Dialect:
    """A delimiter, and whether cells may be quoted as in CSV."""

    delimiter: str
    quoted: bool = True

    def records(self, path: Path, lines: Iterable[str]) -> Iterator[Record]:
        """Split `lines` into records, and strip the whitespace around each cell."""
        lines = (line.removeprefix("\ufeff") for line in lines)  # from concatenated files
        if self.quoted:
            split = self._unquoted(path, lines)
        else:
            split = ((n, len(line), line.split(self.delimiter)) for n, line in enumerate(lines, 1))
        for line, chars, cells in split:
            if len(cells) > MOST_COLUMNS:
                raise fault(path, line, f"there are over {MOST_COLUMNS:,} columns. Remove some.")
            yield Record(line, chars, [cell.strip() for cell in cells])

    def readable(self, path: Path, head: list[str]) -> list[Record]:
        """Return the non-blank records of `head`, up to the first malformed or truncated one."""
        records: list[Record] = []
        with suppress(InputError):
            records.extend(record for record in self.records(path, head) if record.filled)
        return records

    def _unquoted(self, path: Path, lines: Iterable[str]) -> Iterator[tuple[int, int, list[str]]]:
        """Parse quoted CSV, and yield (line number, size in characters, cells) for each row."""
        start = 1
        chars = 0

        def bounded() -> Iterator[str]:
            nonlocal chars
            for line in lines:
                chars += len(line) + 1
                if chars > LONGEST_LINE + 1:
                    raise csv.Error(f"row longer than the limit ({LONGEST_LINE})")
                yield line.replace("\r", " ").rstrip(" ") + "\n"

        reader = csv.reader(bounded(), delimiter=self.delimiter, skipinitialspace=True, strict=True)
        try:
            for cells in reader:
                yield start, chars, cells
                start = reader.line_num + 1
                chars = 0
        except csv.Error as error:
            way_out = 'Close each quote, and write "" for a quote inside a quoted cell.'
            if "limit" in str(error):
                way_out += " Keep to one sentence a cell."
            raise fault(path, start, f"this row is not CSV ({error}). {way_out}") from None


TABS = Dialect("\t", quoted=False)


def sniffed(path: Path, head: list[str], delimiters: str, usual: str) -> Dialect:
    """Return the dialect that splits the most lines into the same number of cells, above one.

    `csv.Sniffer` goes by how often a character occurs, and takes the commas of prose for columns.
    """

    def fitness(dialect: Dialect) -> float:
        records = dialect.readable(path, head)
        width = usual_width(records)
        if width < 2:
            return 0
        share = sum(len(each.cells) == width for each in records) / len(records)
        share *= min(1, 0.5 + (records[-1].line + 1) / len(head))  # penalise a malformed row
        if dialect.delimiter == "\t":
            return share + _TAB_BONUS
        penalty = _PROSE_PENALTY_IN_TSV if usual == "\t" else _PROSE_PENALTY
        return share - penalty * share_in_prose(dialect.delimiter, head)

    dialects = [Dialect(each) for each in delimiters]
    if "\t" in delimiters:
        dialects.insert(0, TABS)
    best = max(dialects, key=fitness)
    return best if fitness(best) > 0 else Dialect(usual)


def share_in_prose(delimiter: str, lines: list[str]) -> float:
    """Return the fraction of delimiters that are followed by a space.

    A sentence has a space after its commas, and a tabular file hardly ever does.
    """
    text = "\n".join(lines)
    return text.count(f"{delimiter} ") / max(1, text.count(delimiter))


def usual_width(records: list[Record]) -> int:
    """Return the commonest cell count above one, or 1 if most records have a single cell."""
    counts = Counter(len(each.cells) for each in records)
    if counts[1] > counts.total() / 2:
        return 1
    return min((w for w in counts if w > 1), key=lambda w: (-counts[w], w), default=0)


def quotes_its_cells(lines: Iterable[str], width: int) -> bool:
    """Return whether a TSV file quotes its cells.

    Spreadsheets and dataframes quote cells, whereas corpora treat quotes as text. The first
    evidence may come anywhere, and a quote misread as opening a cell would swallow later rows. So
    this reads on until it meets a quote that no quoting writer would produce.
    """
    count = 0  # of lines
    whole = 0  # cells with a quote at both ends
    needed = False  # whether a cell has something that a writer would have had to quote
    for line in lines:
        count += 1
        if '"' not in line:
            continue
        cells = line.split("\t")
        for cell in (cell.strip() for cell in cells if '"' in cell):
            if cell == '""':
                continue
            parts = _PART_OF_QUOTED.fullmatch(cell)
            if not parts:
                return False
            opening, inside, closing = parts.groups()
            if opening and closing:
                whole += 1
                needed |= '"' in inside or "," in inside
            else:
                needed |= len(cells) != width
    return needed or whole > count
