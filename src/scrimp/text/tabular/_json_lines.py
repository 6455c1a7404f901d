"""Reading JSON Lines or one JSON array. A nested column is named by its path: `translation.en`.

An array's items go to the same decoder as lines do. ijson would read other text: it refuses the NaN
that dataframes write, respells 1e3 as 1E+3, and turns half a character into a question mark. Nor
does it tell the line of an item or of an error.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from scrimp.errors import InputError
from scrimp.text._encoding import decode, opened
from scrimp.text._reading import LONGEST_LINE, fault, read_lines
from scrimp.text.tabular._rows import DEEPEST, MOST_COLUMNS, Row, Sheet, keys_in_order, sampled

_NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # NUL and surrogates, which only an escape can produce
_LONGEST_PATH = 1000
_ONE_EACH = "Put one object on each line, or make the file one array of objects."
_TOO_LONG = f"no pair ends within the limit of {LONGEST_LINE:,} characters. Close or shorten it."
_NOT_SPACE = re.compile(r"[^ \t\r\n]")
_ITEM = "\0"  # stands for an item among the characters that may come next; no text has it
_ALLOWED_AFTER = {"[": _ITEM + "]", ",": _ITEM, "]": ""}


def read_json_lines(path: Path, encoding: str) -> Sheet:
    return _sheet(_lines(path, encoding))


def read_json_array(path: Path, encoding: str) -> Sheet:
    """Open a file that is one array, and hold only a block of its text at a time."""
    return _sheet(_items(path, encoding))


def _sheet(every_row: Iterator[Row]) -> Sheet:
    sample, rows = sampled(every_row)
    keys = keys_in_order(sample)
    return Sheet({key: "" if key.isdecimal() else key for key in keys}, sample, rows)


def row_decoder() -> json.JSONDecoder:
    """Return a decoder that leaves a number as it is written, and takes NaN for null."""
    return json.JSONDecoder(
        object_pairs_hook=_object, parse_int=str, parse_float=str, parse_constant=lambda _: None
    )


def _lines(path: Path, encoding: str) -> Iterator[Row]:
    decoder = row_decoder()
    for number, line in enumerate(read_lines(path, encoding), start=1):
        if line := line.removeprefix("\ufeff").strip():
            try:
                yield Row(number, len(line), cells_of(decoder.decode(line)))
            except (ValueError, RecursionError) as error:
                raise _fault(path, number, error) from None


def _items(path: Path, encoding: str) -> Iterator[Row]:
    """Yield each item of an array. One that does not parse is tried again with more text."""
    decoder = row_decoder()
    text = ""
    line = 1
    allowed = "["
    with opened(path) as stream:
        for more, problem in decode(stream, encoding):
            text += more
            at = 0
            if problem:
                raise fault(path, line + text.count("\n"), problem)
            while found := _NOT_SPACE.search(text, at):
                line += text.count("\n", at, found.start())
                at = found.start()
                if found[0] in allowed:
                    at += 1
                    allowed = _ALLOWED_AFTER[found[0]]
                    continue
                if _ITEM not in allowed:
                    raise fault(path, line, f"this is not one JSON array. {_ONE_EACH}")
                try:
                    value, end = decoder.raw_decode(text, at)
                    yield Row(line, end - at, cells_of(value))
                except json.JSONDecodeError as error:
                    if more and len(text) - at <= LONGEST_LINE:
                        break
                    if more and (error.pos > len(text) - 16 or "Unterminated" in error.msg):
                        raise fault(path, line, _TOO_LONG) from None
                    raise _fault(path, line + text.count("\n", at, error.pos), error) from None
                except (ValueError, RecursionError) as error:
                    raise _fault(path, line, error) from None
                line += text.count("\n", at, end)
                at = end
                allowed = ",]"
            else:
                line += text.count("\n", at)
                at = len(text)
            text = text[at:]
    if allowed:
        raise fault(path, line, "the array does not end. Check that the file is complete.")


def cells_of(value: object) -> dict[str, str]:
    is_table = isinstance(value, list) and all(isinstance(item, dict) for item in value)
    if is_table or not isinstance(value, dict | list):
        raise ValueError(f"this is not one pair. {_ONE_EACH}")
    cells: dict[str, str] = {}
    _flatten(value, "", cells, DEEPEST)
    return cells


def key_within(key: str, name: str | int) -> str:
    """Return the key of a member of the value at `key`. An array's items count from 1."""
    return f"{key[: _LONGEST_PATH + 1]}.{name}" if key else str(name)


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
    if len(found := dict(pairs)) < len(pairs):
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
        for name, item in value.items() if isinstance(value, dict) else enumerate(value, start=1):
            _flatten(item, key_within(key, name), cells, levels - 1)
