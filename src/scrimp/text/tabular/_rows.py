"""The rows and columns that every tabular format is parsed into."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import NamedTuple

DEEPEST = 64  # levels of nesting
MOST_COLUMNS = 10_000
# Limits on the sample that a layout is inferred from.
SAMPLE_ROWS = 1000
SAMPLE_CHARS = 2**17
JOIN = "\0"  # between the keys of columns that are read as one


class Row(NamedTuple):
    line: int  # the line on which the row starts
    chars: int  # characters that the row takes in the file
    cells: Mapping[str, str]  # by column key; empty for a blank row


class Sheet(NamedTuple):
    """An open tabular file: its column names, a sample of its rows, and an iterator over them."""

    labels: dict[str, str]  # column names by key; "" for an unnamed column
    sample: list[Row]  # the first rows that are not blank
    rows: Iterator[Row]  # all rows, including the sample


def cell_of(cells: Mapping[str, str], key: str) -> str:
    """Return a row's text in one column, or in several with a space between them."""
    if key in cells or JOIN not in key:
        return cells.get(key, "")
    return " ".join(filter(None, map(cells.get, key.split(JOIN))))


def sampled(rows: Iterable[Row]) -> tuple[list[Row], Iterator[Row]]:
    """Return the first non-blank rows, and an iterator over all rows from the start."""
    rows = iter(rows)
    first = []
    chars = 0
    for row in rows:
        first.append(row)
        chars += row.chars
        if len(first) == SAMPLE_ROWS or chars >= SAMPLE_CHARS:
            break
    return [row for row in first if row.cells], chain(first, rows)


def keys_in_order(sample: list[Row]) -> dict[str, None]:
    """Return the column keys in the order that most rows have them.

    Using only the first row would let one missing cell swap the source and the target.
    """
    orders = Counter(tuple(row.cells) for row in sample)
    ranked = sorted(orders, key=lambda order: (len(order) < 2, -orders[order]))
    return dict.fromkeys(chain.from_iterable(ranked))
