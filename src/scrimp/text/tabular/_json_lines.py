"""Reading JSON Lines or one JSON array. A nested column is named by its path: `translation.en`.

An array's items go to the same decoder as lines do. ijson would read other text: it refuses the NaN
that dataframes write, respells 1e3 as 1E+3, and turns half a character into a question mark. Nor
does it tell the line of an item or of an error.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from scrimp.errors import InputError
from scrimp.text._encoding import decode, opened
from scrimp.text._reading import LONGEST_LINE, fault, read_lines
from scrimp.text.tabular._rows import DEEPEST, MOST_COLUMNS, Row, Sheet, keys_in_order, sampled

_NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # NUL and surrogates, which only an escape can produce
_LONGEST_PATH = 1000
_LONGEST_TOKEN = 16  # an error this near the end of a text may be a token that was cut in two
_ONE_EACH = "Put one object on each line, or make the file one array of objects."
_TOO_LONG = f"no pair ends within the limit of {LONGEST_LINE:,} characters. Close or shorten it."
_NOT_SPACE = re.compile(r"[^ \t\r\n]")
_ITEM = "\0"  # stands for an item among the characters that may come next; no text has it
_ALLOWED_AFTER = {"[": _ITEM + "]", ",": _ITEM, "]": ""}


class _Item(NamedTuple):
    line: int
    chars: int
    value: object


def read_json_lines(path: Path, encoding: str) -> Sheet:
    return _sheet(_rows(path, _lines(path, encoding, row_decoder())))


def read_json_array(path: Path, encoding: str) -> Sheet:
    """Open a file that is one array, and hold only a block of its text at a time."""
    return _sheet(_rows(path, _Array(path, row_decoder()).items(encoding)))


def json_values(
    path: Path, encoding: str, decoder: json.JSONDecoder, *, is_array: bool
) -> Iterator[tuple[int, object]]:
    """Yield each row's line and its value, which stays nested."""
    items = _Array(path, decoder).items(encoding) if is_array else _lines(path, encoding, decoder)
    return ((item.line, item.value) for item in items)


def _rows(path: Path, items: Iterator[_Item]) -> Iterator[Row]:
    for line, chars, value in items:
        try:
            cells = cells_of(value)
        except (ValueError, RecursionError) as error:
            raise _fault(path, line, error) from None
        yield Row(line, chars, cells)


def _sheet(every_row: Iterator[Row]) -> Sheet:
    sample, rows = sampled(every_row)
    keys = keys_in_order(sample)
    return Sheet({key: "" if key.isdecimal() else key for key in keys}, sample, rows)


def row_decoder() -> json.JSONDecoder:
    """Return a decoder that leaves a number as it is written, and takes NaN for null."""
    return json.JSONDecoder(
        object_pairs_hook=_object, parse_int=str, parse_float=str, parse_constant=lambda _: None
    )


def _lines(path: Path, encoding: str, decoder: json.JSONDecoder) -> Iterator[_Item]:
    for number, line in enumerate(read_lines(path, encoding), start=1):
        line = line.removeprefix("\ufeff").strip()
        if line:
            try:
                yield _Item(number, len(line), decoder.decode(line))
            except (ValueError, RecursionError) as error:
                raise _fault(path, number, error) from None


class _Array:
    """Finds the items of an array. One that does not parse is tried again with more text."""

    def __init__(self, path: Path, decoder: json.JSONDecoder) -> None:
        self._path = path
        self._decoder = decoder
        self._text = ""
        self._at = 0  # how much of the text has been read
        self._line = 1  # of that place
        self._allowed = "["  # what may come next

    def items(self, encoding: str) -> Iterator[_Item]:
        with opened(self._path) as stream:
            for more, problem in decode(stream, encoding):
                self._text = self._text[self._at :] + more
                self._at = 0
                if problem:
                    raise fault(self._path, self._line_of(len(self._text)), problem)
                yield from self._whole_items(is_last=not more)
        if self._allowed:
            reason = "the array does not end. Check that the file is complete."
            raise fault(self._path, self._line, reason)

    def _whole_items(self, *, is_last: bool) -> Iterator[_Item]:
        while found := _NOT_SPACE.search(self._text, self._at):
            if found.start() > self._at:
                self._advance(found.start())
            mark = found[0]
            if mark in self._allowed:
                self._at += 1
                self._allowed = _ALLOWED_AFTER[mark]
                continue
            if _ITEM not in self._allowed:
                raise fault(self._path, self._line, f"this is not one JSON array. {_ONE_EACH}")
            item = self._item(is_last=is_last)
            if item is None:
                return
            yield item
            self._advance(self._at + item.chars)
            self._allowed = ",]"
        self._advance(len(self._text))

    def _item(self, *, is_last: bool) -> _Item | None:
        """Return the item that starts here, or None if more text may complete it."""
        try:
            value, end = self._decoder.raw_decode(self._text, self._at)
            return _Item(self._line, end - self._at, value)
        except json.JSONDecodeError as error:
            if not is_last and len(self._text) - self._at <= LONGEST_LINE:
                return None
            if not is_last and _ends_too_soon(error):
                raise fault(self._path, self._line, _TOO_LONG) from None
            raise _fault(self._path, self._line_of(error.pos), error) from None
        except (ValueError, RecursionError) as error:
            raise _fault(self._path, self._line, error) from None

    def _advance(self, offset: int) -> None:
        self._line += self._text.count("\n", self._at, offset)
        self._at = offset

    def _line_of(self, offset: int) -> int:
        return self._line + self._text.count("\n", self._at, offset)


def _ends_too_soon(error: json.JSONDecodeError) -> bool:
    return error.pos > len(error.doc) - _LONGEST_TOKEN or "Unterminated" in error.msg


def cells_of(value: object) -> dict[str, str]:
    is_table = isinstance(value, list) and all(isinstance(item, dict) for item in value)
    if is_table or not isinstance(value, dict | list):
        raise ValueError(f"this is not one pair. {_ONE_EACH}")
    cells: dict[str, str] = {}
    _flatten(value, "", cells, DEEPEST)
    return cells


def key_within(key: str, name: str | int) -> str:
    """Return the key of a member of the value at `key`. An array's items count from 1."""
    if not key:
        return str(name)
    return f"{key[: _LONGEST_PATH + 1]}.{name}"


def _fault(path: Path, line: int, error: Exception) -> InputError:
    if isinstance(error, json.JSONDecodeError):
        return fault(
            path, line, f"this is not JSON ({error.msg}, column {error.colno}). {_ONE_EACH}"
        )
    if isinstance(error, RecursionError):
        return fault(path, line, f"it is nested over {DEEPEST} deep. Flatten it.")
    return fault(path, line, str(error))


def _object(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """Build a JSON object from its pairs, and refuse duplicate keys."""
    found = dict(pairs)
    if len(found) < len(pairs):
        raise ValueError("an object has the same key twice. Remove one.")
    return found


def _flatten(value: object, key: str, cells: dict[str, str], levels: int) -> None:
    """Add each string in `value` to `cells` under its dotted path, at most `levels` deep."""
    if isinstance(value, str):
        if _NOT_TEXT.search(value):
            raise ValueError("a \\u escape is NUL or half a character. Fix or remove it.")
        if len(cells) == MOST_COLUMNS or len(key) > _LONGEST_PATH:
            raise ValueError(
                f"there are over {MOST_COLUMNS:,} values, or keys of over {_LONGEST_PATH:,} "
                "characters. Keep only the text."
            )
        cells[key] = value
    elif isinstance(value, dict | list):
        if not levels:
            raise RecursionError
        members = value.items() if isinstance(value, dict) else enumerate(value, start=1)
        for name, item in members:
            _flatten(item, key_within(key, name), cells, levels - 1)
