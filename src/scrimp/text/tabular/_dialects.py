"""How the lines of a TSV or CSV file are cut into cells."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from scrimp.errors import InputError
from scrimp.text._reading import LONGEST_LINE
from scrimp.text.tabular._rows import MOST_COLUMNS, fault

DELIMITERS = "\t;|,"  # the least likely to be in a sentence comes first, and wins a tie
_PART_OF_QUOTED = re.compile(r'("?)((?:[^"]|"")*+)("?)')


class Record(NamedTuple):
    line: int
    chars: int
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quoted: bool = True

    def records(self, path: Path, lines: Iterable[str]) -> Iterator[Record]:
        lines = (line.removeprefix("\ufeff") for line in lines)  # left by joining files
        split = (
            self._unquoted(path, lines)
            if self.quoted
            else ((n, len(line), line.split(self.delimiter)) for n, line in enumerate(lines, 1))
        )
        for line, chars, cells in split:
            if len(cells) > MOST_COLUMNS:
                raise fault(path, line, f"there are over {MOST_COLUMNS:,} columns. Remove some.")
            yield Record(line, chars, [cell.strip() for cell in cells])

    def readable(self, path: Path, head: list[str]) -> list[Record]:
        """Those that are not blank, up to any that is broken or is cut short where `head` ends."""
        records: list[Record] = []
        with suppress(InputError):
            records.extend(record for record in self.records(path, head) if record.filled)
        return records

    def _unquoted(self, path: Path, lines: Iterable[str]) -> Iterator[tuple[int, int, list[str]]]:
        start, chars = 1, 0

        def bounded() -> Iterator[str]:
            nonlocal chars
            for line in lines:
                if (chars := chars + len(line) + 1) > LONGEST_LINE + 1:
                    raise csv.Error(f"row longer than the limit ({LONGEST_LINE})")
                yield line.replace("\r", " ").rstrip(" ") + "\n"

        reader = csv.reader(bounded(), delimiter=self.delimiter, skipinitialspace=True, strict=True)
        try:
            for cells in reader:
                yield start, chars, cells
                start, chars = reader.line_num + 1, 0
        except csv.Error as error:
            way_out = 'Close each quote, and write "" for a quote inside a quoted cell.'
            way_out += " Keep to one sentence a cell." if "limit" in str(error) else ""
            raise fault(path, start, f"this row is not CSV ({error}). {way_out}") from None


def sniffed(path: Path, head: list[str], delimiters: str, usual: str) -> Dialect:
    """The way to cut these lines that gives the most of them one number of cells, above one.

    `csv.Sniffer` goes by how often a character occurs, and takes the commas of prose for columns.
    """

    def fitness(dialect: Dialect) -> float:
        records = dialect.readable(path, head)
        if (width := usual_width(records)) < 2:
            return 0
        share = sum(len(each.cells) == width for each in records) / len(records)
        share *= min(1, 0.5 + (records[-1].line + 1) / len(head))  # less, if a row is broken
        if dialect.delimiter == "\t":
            return share + 0.3
        return share - (1 if usual == "\t" else 0.4) * share_in_prose(dialect.delimiter, head)

    dialects = [Dialect(each) for each in delimiters]
    dialects[:0] = [Dialect("\t", quoted=False)] * ("\t" in delimiters)
    best = max(dialects, key=fitness)
    return best if fitness(best) > 0 else Dialect(usual)


def share_in_prose(delimiter: str, lines: list[str]) -> float:
    """A sentence has a space after its commas, and a table hardly ever."""
    text = "\n".join(lines)
    return text.count(f"{delimiter} ") / max(1, text.count(delimiter))


def usual_width(records: list[Record]) -> int:
    counts = Counter(len(each.cells) for each in records)
    if counts[1] > counts.total() / 2:
        return 1
    return min((w for w in counts if w > 1), key=lambda w: (-counts[w], w), default=0)


def quotes_its_cells(lines: Iterable[str], width: int) -> bool:
    """For TSV. Spreadsheets and dataframes do; corpora take quotes as they stand.

    The first sign may come anywhere, and a quote that is misread as opening a cell would swallow
    later rows. So this reads on until it meets a quote that no such writer leaves.
    """
    count, whole, needed = 0, 0, False
    for line in lines:
        count += 1
        cells = line.split("\t") if '"' in line else []
        for cell in (cell.strip() for cell in cells if '"' in cell):
            if cell == '""':
                continue
            if not (parts := _PART_OF_QUOTED.fullmatch(cell)):
                return False
            if parts[1] and parts[3]:
                whole += 1
                needed |= '"' in parts[2] or "," in parts[2]
            else:
                needed |= len(cells) != width
    return needed or whole > count
