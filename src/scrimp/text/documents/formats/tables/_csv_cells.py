"""Writing one cell of a CSV or TSV file."""

import re

from scrimp.text.tabular._dialects import Dialect

_FORMULA = re.compile(r"\s*+[=+\-@]\s*+\S")
_NUMBER = re.compile(r"\s*+[+-]\d[\d.,]*+(e[+-]?\d++)?\s*+", re.IGNORECASE)
_BREAK = re.compile(r"[\t\r\n]+")


def as_cell(text: str, dialect: Dialect) -> str:
    """Return a cell that is read back as `text`, as far as the dialect can hold it."""
    if not dialect.quoted:
        return _BREAK.sub(" ", text)
    if text != text.strip() or any(mark in text for mark in f'{dialect.delimiter}"\r\n'):
        return '"' + text.replace('"', '""') + '"'
    return text


def as_text_cell(text: str, dialect: Dialect) -> str:
    """Return a cell that no spreadsheet takes for a formula. Quotes alone would not stop one."""
    seen = text if dialect.quoted else text.replace('"', "")
    if _FORMULA.match(seen) and not _NUMBER.fullmatch(seen):
        text = f"'{text}"
    return as_cell(text, dialect)
