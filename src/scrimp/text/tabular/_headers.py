"""Telling a table's title and header from its pairs."""

import re
from collections.abc import Callable, Sequence
from itertools import pairwise

from scrimp.text._rules import TextRules
from scrimp.text.tabular._dialects import Dialect, Record
from scrimp.text.tabular._labels import is_label, language_of

_TITLE_ROWS = 8  # a header is looked for only this far down
_COMPARED_ROWS = 20  # below a row, which show whether it stands out
_LONGEST_HEADING = 24  # characters, in a row that stands out from sentences
_LONGEST_CODE = 3  # a capitalised cell this short, such as No, may be a word and not a language
_MOST = 0.5  # of the rows
_NEARLY_ALL = 0.9
# Words that name the sides in tasks besides translation.
_TASK_WORDS = re.compile(
    "(article|document|summary|abstract|highlight|headline|title|body|content|dialogue|dialog|story"
    "|paragraph|passage|instruction|query|reply|paraphrase|complex|simple|simplified|formal|informal"
    "|incorrect|correct|corrected|correction|noisy|clean|text|input|output|id)s?",
    re.IGNORECASE,
)
_NAME = re.compile(r"[^\W\d][\w-]{0,30}", re.ASCII)
_UNSPACED_RUN = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3000-\u9fff]{6}")
_SNAKE_CASE = re.compile(r"[a-z]+(_[a-z\d]+)+")
# Language codes that are also whole sentences, in English or its neighbours.
_ALSO_WORDS = {"hi", "no", "so", "it", "is", "am", "be", "my", "he", "or", "as", "ja", "si", "da"}


def find_header(
    records: list[Record],
    dialect: Dialect,
    names: Sequence[str],
    stated: bool | None,
    rules: TextRules,
) -> tuple[int | None, bool]:
    """Return the index of the header or None, and whether the first row could be read either way.

    A row that contains all the `names` is the header. `stated` says whether there is one.
    """
    if stated is False or not records:
        return None, False
    for place, record in enumerate(records[:_TITLE_ROWS]):
        if _has_all(record, names):
            return place, False
    found = _header_index(records)
    first, *below = below_title(records, dialect)
    is_unclear = found is not None and _may_be_a_pair(records[found], below)
    if found is not None and not (stated and is_unclear):
        return found, is_unclear and rules.judges_headers
    if stated:
        return records.index(first), False
    if not rules.judges_headers:
        return None, False
    for place, record in enumerate(records[:_TITLE_ROWS]):
        if _names_a_task(record, records[place + 1 :]):
            return place, False
        if len(record.filled) > 1:
            break
    return None, _stands_alone(first, below)


def _has_all(record: Record, names: Sequence[str]) -> bool:
    """Return whether a row has each name, or else each of the names that it joins with +."""
    cells = {cell.casefold() for cell in record.cells}
    wanted = set()
    for name in map(str.casefold, names):
        parts = [name] if name in cells else name.split("+")
        wanted |= {part for part in map(str.strip, parts) if not part.isdecimal()}
    return bool(wanted) and wanted <= cells


def _may_be_a_pair(record: Record, below: list[Record]) -> bool:
    """As `Hi` and `No` may, or `French` and `Français`."""
    cells = list(filter(is_label, record.filled))
    if len(cells) != 2 or not all(map(str.isalpha, cells)):
        return False
    words = [cell.lower() for cell in cells]
    languages = set(map(language_of, cells))
    if all(map(_may_be_a_short_word, cells)) and "en" not in languages:
        return not _ALSO_WORDS.isdisjoint(words)
    if words == cells and _share(below, _has_a_capital) > _MOST:
        return False  # a pair would have capitals, as the others do
    name_one_language = len(languages) == 1 and None not in languages
    return name_one_language or _ALSO_WORDS.issuperset(words)


def _may_be_a_short_word(cell: str) -> bool:
    return cell.istitle() and len(cell) <= _LONGEST_CODE


def _has_a_capital(record: Record) -> bool:
    return any(cell[0].isupper() for cell in record.filled)


def _names_a_task(record: Record, below: list[Record]) -> bool:
    """Return whether two cells are such as `article` and `summary`, above sentences if any."""

    def is_name(cell: str) -> bool:
        return all(map(_TASK_WORDS.fullmatch, cell.split())) or bool(_SNAKE_CASE.fullmatch(cell))

    names = {c.lower().removesuffix("s") for c in record.filled if is_name(c) or is_label(c)}
    is_prose = not below or _share(below, _has_a_sentence) > _MOST
    return len(names) > 1 and any(map(is_name, record.filled)) and is_prose


def _stands_alone(record: Record, below: list[Record]) -> bool:
    """Return whether `record` has a bare word in each cell, and the rows below have sentences."""
    cells = record.filled
    are_names = len(cells) > 1 and all(map(_NAME.fullmatch, cells)) and len(below) > 1
    # Words with capitals are more often a pair, so they need stronger evidence.
    needed = _NEARLY_ALL if "".join(cells).islower() else 1
    return are_names and _share(below, _has_a_sentence) >= needed


def _has_a_sentence(record: Record) -> bool:
    return any(cell.count(" ") > 1 or _UNSPACED_RUN.search(cell) for cell in record.cells)


def _share(records: list[Record], holds: Callable[[Record], bool]) -> float:
    return sum(map(holds, records)) / max(1, len(records))


def _header_index(records: list[Record]) -> int | None:
    """Return the index of the header among the first records, or None if there is no header."""
    for place, record in enumerate(records[:_TITLE_ROWS]):
        below = records[place + 1 : place + 1 + _COMPARED_ROWS]
        if _is_header(record, below):
            return place
        is_title = len(record.filled) < 2 or _is_followed_by_a_gap(record, below) or not place
        if not is_title:
            break
    return None


def _is_header(record: Record, below: list[Record]) -> bool:
    """Return whether `record` is a header.

    Two cells that read as column names are enough. So is one, if the rows below are sentences and
    this row is not.
    """
    cells = record.filled
    if len(cells) < 2:
        return False
    following = set(below[0].cells) if below else set()
    labels = {cell for cell in cells if is_label(cell) and cell not in following}
    if len(labels) > 1:
        return True
    numbered = cells == [str(number) for number in range(len(cells))]  # a dataframe's default
    wordy = sum(max(cell.count(" ") for cell in each.cells) > 1 for each in below)
    stands_out = wordy > _MOST * len(below) and max(map(len, cells)) <= _LONGEST_HEADING
    has_a_clear_label = any(is_label(cell) and not _may_be_a_short_word(cell) for cell in cells)
    return (has_a_clear_label or numbered) and stands_out and len(below) > 1


def below_title(records: list[Record], dialect: Dialect) -> list[Record]:
    """Return the records after any title, in a file that has no header.

    A title differs from a pair with a missing side by a blank row after it or a lack of commas.
    """
    for place, (record, after) in enumerate(pairwise(records[:_TITLE_ROWS]), start=1):
        if len(record.filled) > 1:
            break
        bare = len(record.cells) == 1 and dialect.delimiter != "\t"  # editors trim tabs
        if (bare or _is_followed_by_a_gap(record, [after])) and len(after.filled) > 1:
            return records[place:]
    return records


def _is_followed_by_a_gap(record: Record, below: list[Record]) -> bool:
    """Return whether a blank row lies between `record` and the first record `below` it."""
    last_line = record.line + sum(cell.count("\n") for cell in record.cells)
    return bool(below) and below[0].line > last_line + 1
