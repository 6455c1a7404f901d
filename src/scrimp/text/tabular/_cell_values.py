"""The value of a workbook's cell, as text."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from scrimp.text.tabular._xml_parts import Element, elements

# Excel writes a character that XML would lose as _x000D_, and a look-alike's _ as _x005F_.
_ESCAPE = re.compile("_x([0-9A-Fa-f]{4})_")
_UNWRITABLE = "\0-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff"
_TO_ESCAPE = re.compile(f"[{_UNWRITABLE}]|_(?=x[0-9A-Fa-f]{{4}}[_{_UNWRITABLE}])")
_LONGEST_FORMAT = 255  # as in Excel


def escaped(text: str) -> str:
    return _TO_ESCAPE.sub(lambda found: f"_x{ord(found[0]):04X}_", text)


def unescaped(text: str) -> str:
    if "_x" not in text:
        return text
    text = _ESCAPE.sub(lambda found: chr(int(found[1], 16)), text)
    # Two escapes can be the halves of one character. One half, or NUL, is no text.
    whole = text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
    return whole.replace("\0", "\ufffd")


def is_formula(cell: Element) -> bool:
    """A cell that a neighbour's formula spills into has the type of a result, and no formula."""
    return bool(cell.named("f")) or (cell.attributes.get("t") == "str" and not _saved(cell))


def lacks_value(cell: Element) -> bool:
    """Return whether a cell has a formula that no spreadsheet has worked out yet."""
    return bool(cell.named("f")) and cell.attributes.get("t") != "str" and not _saved(cell)


class CellValues:
    """What a workbook's cells refer to: its shared strings, and which styles show dates."""

    def __init__(self, openpyxl: Any, strings: bytes, styles: bytes, *, from_1904: bool) -> None:
        self._strings = [_string(each) for each in elements(strings, "sst", "si")]
        self._numbers = openpyxl.styles.numbers
        self._dates = openpyxl.utils.datetime
        self._epoch = self._dates.MAC_EPOCH if from_1904 else self._dates.WINDOWS_EPOCH
        formats = _formats(styles, self._numbers.BUILTIN_FORMATS)
        self._date_styles = _styles_with(formats, self._numbers.is_date_format)
        self._duration_styles = _styles_with(formats, self._numbers.is_timedelta_format)

    def text(self, cell: Element) -> str:
        """Return a cell's text or value. That of a formula is the last one that was saved."""
        kind = cell.attributes.get("t", "n")
        if kind == "inlineStr":
            return "".join(map(_string, cell.named("is")))
        saved = _saved(cell)
        if not saved:
            return ""
        if kind == "s":
            return self._strings[int(saved)]
        if kind == "b":
            return str(saved in ("1", "true"))
        if kind == "n":
            return self._number(saved, int(cell.attributes.get("s") or 0))
        return unescaped(saved)

    def _number(self, saved: str, style: int) -> str:
        is_whole = saved.lstrip("-").isdecimal()
        number = int(saved) if is_whole else float(saved)
        if style in self._date_styles:
            is_duration = style in self._duration_styles
            with suppress(OverflowError, ValueError):  # no date is that far away
                return str(self._dates.from_excel(number, self._epoch, timedelta=is_duration))
        return str(number)


def _saved(cell: Element) -> str:
    return "".join(value.text for value in cell.named("v"))


def _string(item: Element) -> str:
    """Join a string's runs of formatted text. Its guides to pronunciation are left out."""
    runs = [item, *item.named("r")]
    return "".join(unescaped(text.text) for run in runs for text in run.named("t"))


def _formats(styles: bytes, built_in: dict[int, str]) -> list[str]:
    """Return the number format of each style."""
    codes = dict(built_in)
    for each in elements(styles, "numFmts", "numFmt"):
        codes[int(each.attributes["numFmtId"])] = each.attributes["formatCode"][:_LONGEST_FORMAT]
    numbers = (each.attributes.get("numFmtId", 0) for each in elements(styles, "cellXfs", "xf"))
    return [codes.get(int(number), "") for number in numbers]


def _styles_with(formats: list[str], holds: Callable[[str], bool]) -> set[int]:
    fitting = set(filter(holds, set(formats)))
    return {style for style, code in enumerate(formats) if code in fitting}
