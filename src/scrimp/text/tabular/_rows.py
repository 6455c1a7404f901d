"""What every format of table is read into."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from scrimp.errors import InputError

DEEPEST = 64  # levels of nesting
MOST_COLUMNS = 10_000
SAMPLE_ROWS, SAMPLE_CHARS = 1000, 2**17  # that the form of a table is told from


class Row(NamedTuple):
    line: int  # where it starts
    chars: int  # that it takes in the file
    cells: Mapping[str, str]  # by the column's key; none in a blank row


class Sheet(NamedTuple):
    labels: dict[str, str]  # what each column is called, by its key; empty if it has no name
    sample: list[Row]  # the first rows that are not blank
    rows: Iterator[Row]  # all of them, the sample included


def sampled(rows: Iterable[Row]) -> tuple[list[Row], Iterator[Row]]:
    rows, first, chars = iter(rows), [], 0
    for row in rows:
        first.append(row)
        chars += row.chars
        if len(first) == SAMPLE_ROWS or chars >= SAMPLE_CHARS:
            break
    return [row for row in first if row.cells], chain(first, rows)


def keys_in_order(sample: list[Row]) -> dict[str, None]:
    """As most rows have them, so that a gap in the first row cannot turn the direction round."""
    orders = Counter(tuple(row.cells) for row in sample)
    ranked = sorted(orders, key=lambda order: (len(order) < 2, -orders[order]))
    return dict.fromkeys(chain.from_iterable(ranked))


def fault(path: Path, line: int, message: str) -> InputError:
    return InputError(f"{path}, line {line}: {message}")
