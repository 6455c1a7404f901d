"""Reading JSON Lines. A nested value's column is named by its path, as in `translation.en`."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from scrimp.text._reading import fault, read_lines
from scrimp.text.tabular._rows import DEEPEST, MOST_COLUMNS, Row, Sheet, keys_in_order, sampled

_NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # NUL and surrogates, which only an escape can produce
_LONGEST_PATH = 1000
_ONE_EACH = "Put one object on each line; jq -c '.[]' makes that from an array."


def read_json_lines(path: Path, encoding: str) -> Sheet:
    sample, rows = sampled(_rows(path, encoding))
    keys = keys_in_order(sample)
    return Sheet({key: "" if key.isdecimal() else key for key in keys}, sample, rows)


def _rows(path: Path, encoding: str) -> Iterator[Row]:
    decoder = json.JSONDecoder(
        object_pairs_hook=_object, parse_int=str, parse_float=str, parse_constant=lambda _: None
    )
    for number, line in enumerate(read_lines(path, encoding), start=1):
        if not (line := line.removeprefix("\ufeff").strip()):
            continue
        cells: dict[str, str] = {}
        try:
            value = decoder.decode(line)
            if isinstance(value, list) and all(isinstance(item, dict) for item in value):
                value = None
            if not isinstance(value, dict | list):
                raise ValueError(f"this is not one pair. {_ONE_EACH}")
            _flatten(value, "", cells, DEEPEST)
        except json.JSONDecodeError as error:
            reason = f"{error.msg}, column {error.colno}"
            raise fault(path, number, f"this is not JSON ({reason}). {_ONE_EACH}") from None
        except RecursionError:
            raise fault(path, number, f"it is nested over {DEEPEST} deep. Flatten it.") from None
        except ValueError as error:
            raise fault(path, number, str(error)) from None
        yield Row(number, len(line), cells)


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
            path = f"{key[: _LONGEST_PATH + 1]}.{name}" if key else str(name)
            _flatten(item, path, cells, levels - 1)
