"""Choosing the source and target columns of a tabular file. An unclear choice is an error."""

import re
from collections.abc import Sequence
from pathlib import Path

from scrimp.errors import InputError
from scrimp.text._reading import shortened
from scrimp.text._rules import TextRules
from scrimp.text.tabular._labels import (
    SOURCE,
    TARGET,
    is_about_the_text,
    language_of,
    may_be_text,
    side_of,
)
from scrimp.text.tabular._rows import JOIN, Sheet

_CREDIT = re.compile(r"\bCC[- ]?(BY|0)|attribution:|tatoeba\.org|^https?://|©", re.IGNORECASE)
_IDENTIFIER = re.compile(r"[\W\d_]*|[!-~]{0,80}\d[!-~]{0,80}")
_MOSTLY = 0.9  # a column with this share of identifiers and credits holds no text
_CATEGORY_REPEATS = 3  # how often a category's value comes, on average, at least
_OFTEN = 5  # more than one row in this many
_LISTED = 8  # columns, in a message
# The two parts of a source, in data for instruction tuning.
_TASKS = "instruction", "instructions"
_DETAILS = "input", "inputs", "context"


def choose(
    path: Path,
    sheet: Sheet,
    asked: Sequence[str],
    languages: Sequence[str],
    count: int,
    rules: TextRules,
) -> list[str]:
    """Return the keys of the `count` columns to read, the source first.

    Columns that are `asked` for take priority, then those in `languages`. Otherwise the choice
    follows from which columns hold text, and from their names.
    """
    if asked:
        keys = [_asked_for(path, sheet, name, count) for name in asked[:count]]
        if len(set(keys)) < count:
            raise _unclear(path, sheet, f"--columns asks for one column of {path} twice", count)
        return keys
    keys = find_all(sheet, languages)
    if len(keys) == count:
        return keys
    if rules.joins_instructions:
        _refuse_instructions(path, sheet, count)
    if count == 2:
        return _source_and_target(path, sheet, rules)
    return [_only_text(path, sheet)]


def _source_and_target(path: Path, sheet: Sheet, rules: TextRules) -> list[str]:
    """Return the only two columns of text, or else the two that name a role or a language."""
    labels = sheet.labels
    texts = text_columns(sheet)
    sources = _with_role(sheet, texts, SOURCE)
    targets = _with_role(sheet, texts, TARGET)
    by_role = [keys[0] for keys in (sources, targets) if len(keys) == 1]
    by_language = [key for key in texts if language_of(labels[key])]
    for keys in texts, by_role, by_language:
        others = set(texts) - set(keys)
        if len(keys) != 2 or any(may_be_text(labels[key]) for key in others):
            continue
        if keys[0] in targets or keys[1] in sources:
            keys = keys[::-1]
        source, target = keys
        may_have_two_parts = rules.joins_instructions and source in sources
        if may_have_two_parts and _is_often_elsewhere(sheet, source, target, others):
            problem = f"The source in {path} is often blank, and its text in another column"
            raise _unclear(path, sheet, f"{problem}. A + joins two columns", count=2)
        return keys
    problem = f"It is not clear which columns of {path} are the source and the target"
    raise _unclear(path, sheet, problem, count=2)


def _only_text(path: Path, sheet: Sheet) -> str:
    """A column that names a language will not do, as that is not the one that is wanted."""
    texts = text_columns(sheet)
    keys = _with_role(sheet, texts, SOURCE) or texts
    if len(keys) == 1 and not language_of(sheet.labels[keys[0]]):
        return keys[0]
    raise _unclear(path, sheet, f"It is not clear which columns of {path} are the text", count=1)


def _with_role(sheet: Sheet, keys: list[str], side: int) -> list[str]:
    return [key for key in keys if side_of(sheet.labels[key]) == side]


def text_columns(sheet: Sheet) -> list[str]:
    """Return the keys of the columns that could be a source or a target.

    Columns of numbers, credits or categories are left out, unless their names say otherwise.
    """
    labels = sheet.labels
    cells: dict[str, list[str]] = {key: [] for key in labels}
    for row in sheet.sample:
        for key, cell in row.cells.items():
            if cell and key in cells:
                cells[key].append(cell)

    def is_text(key: str) -> bool:
        label = labels[key]
        found = cells[key]
        names_a_language = language_of(label) is not None and label.lower() != "id"
        if side_of(label) is not None or names_a_language:
            return True
        others = sum(bool(_IDENTIFIER.fullmatch(cell) or _CREDIT.search(cell)) for cell in found)
        return others < _MOSTLY * len(found) and not is_about_the_text(label)

    def is_category(key: str) -> bool:
        found = cells[key]
        if labels[key].lower() == "id":
            return True
        repeats = 0 < len(set(found)) <= len(found) / _CATEGORY_REPEATS
        return repeats and not any(" " in cell for cell in found)

    texts = list(filter(is_text, labels))
    varied = [key for key in texts if not is_category(key)]
    if len(varied) >= 2:
        return varied
    filled = [key for key in labels if cells[key]]
    if not texts and len(filled) == 2:  # both sides may be numbers or codes
        return filled
    return texts


def find_all(sheet: Sheet, names: Sequence[str]) -> list[str]:
    """Return the distinct keys of the columns that `names` identify, skipping unmatched names."""
    return list(dict.fromkeys(filter(None, (_find(sheet, name) for name in names))))


def _asked_for(path: Path, sheet: Sheet, name: str, count: int) -> str:
    """Return the key of a column that `--columns` names, or of several that it joins with +."""
    key = _find(sheet, name)
    if key:
        return key
    if "+" in name:
        return JOIN.join(_asked_for(path, sheet, part.strip(), count) for part in name.split("+"))
    language = language_of(name)
    alike = [x for x in sheet.labels.values() if language and language_of(x) == language]
    if len(alike) > 1:
        names = map(_as_usually_written, alike[:_LISTED])
        problem = f"--columns asks for {name!r}, which in {path} could be {' or '.join(names)}"
        raise _unclear(path, sheet, problem, count)
    raise _unclear(path, sheet, f"--columns asks for {name!r}, which {path} lacks", count)


def _as_usually_written(label: str) -> str:
    """Give a region its capitals back, as TMX's tags are kept in lower case."""
    return re.sub("-[a-z]{2}$", lambda region: region[0].upper(), shortened(label))


def _is_often_elsewhere(sheet: Sheet, source: str, target: str, others: set[str]) -> bool:
    """Return whether many rows have a target, no source, and a sentence in a third column."""
    elsewhere = 0
    for row in sheet.sample:
        lacks_source = bool(row.cells.get(target)) and not row.cells.get(source)
        if lacks_source and any(" " in row.cells.get(key, "") for key in others):
            elsewhere += 1
    return elsewhere > len(sheet.sample) / _OFTEN


def _refuse_instructions(path: Path, sheet: Sheet, count: int) -> None:
    """In data for instruction tuning, a source has two parts, and either alone would lose text."""
    named = {label.lower(): label for label in sheet.labels.values()}
    task = next((named[name] for name in _TASKS if name in named), None)
    detail = next((named[name] for name in _DETAILS if name in named), None)
    if task and detail:
        targets = [label for label in named.values() if side_of(label) == TARGET] or ["TARGET"]
        columns = ",".join([f"{task}+{detail}", shortened(targets[0])][:count])
        raise InputError(
            f"{path} has both {task!r} and {detail!r}, so it is not clear what the source is. Name "
            f"it with --columns, which can join the two: --columns {columns}."
        )


def _find(sheet: Sheet, name: str) -> str | None:
    """Find a column by its name, the last part of its name, its number from 1 or its language."""
    keys = list(sheet.labels)
    labels = {key: label.casefold().replace("_", "-") for key, label in sheet.labels.items()}
    folded = name.strip().casefold().replace("_", "-")
    language = language_of(name)
    in_language = [key for key in keys if language and language_of(sheet.labels[key]) == language]
    other_region = {key for key in keys if "-" in folded and labels[key].startswith(f"{language}-")}
    for found in (
        [key for key in keys if labels[key] == folded],
        [key for key in keys if labels[key].rpartition(".")[2] == folded],
        [key for number, key in enumerate(keys, start=1) if str(number) == folded],
        [key for key in in_language if key not in other_region],
    ):
        if len(found) == 1:
            return found[0]
    return None


def _unclear(path: Path, sheet: Sheet, problem: str, count: int) -> InputError:
    """Return an error that states `problem`, shows the first row and suggests --columns."""
    if not sheet.sample:
        return InputError(f"{path} has no rows. Give a file with text in it.")
    first = sheet.sample[0]
    lines = [f"{problem}. Line {first.line} has:"]
    for number, (key, label) in enumerate(list(sheet.labels.items())[:_LISTED], start=1):
        name = f" ({shortened(label)})" if label else ""
        lines.append(f"  {number}{name}: {shortened(first.cells.get(key, ''))}")
    example = "--columns 1,2, the source first" if count == 2 else "--columns 1"
    return InputError("\n".join([*lines, f"Give their names or numbers, as in {example}."]))
