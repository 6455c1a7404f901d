"""Choosing the source and target columns of a tabular file. An unclear choice is an error."""

import re
from collections.abc import Sequence
from pathlib import Path

from scrimp.errors import InputError
from scrimp.text._reading import shortened
from scrimp.text._rules import TextRules
from scrimp.text.tabular._labels import is_about_the_text, language_of, may_be_text, side_of
from scrimp.text.tabular._rows import JOIN, Sheet

_CREDIT = re.compile(r"\bCC[- ]?(BY|0)|attribution:|tatoeba\.org|^https?://|©", re.IGNORECASE)
_IDENTIFIER = re.compile(r"[\W\d_]*|[!-~]{0,80}\d[!-~]{0,80}")
_MOSTLY = 0.9
_LISTED = 8
_TASKS, _DETAILS = ("instruction", "instructions"), ("input", "inputs", "context")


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
    if len(keys := find_all(sheet, languages)) == count:
        return keys
    if rules.joins_instructions:
        _refuse_instructions(path, sheet, count)
    texts, labels = text_columns(sheet), sheet.labels
    sides = [[key for key in texts if side_of(labels[key]) == side] for side in (0, 1)]
    by_role = [keys[0] for keys in sides if len(keys) == 1]
    for keys in (texts, by_role, [key for key in texts if language_of(labels[key])]):
        if len(keys) == 2 == count and not any(may_be_text(labels[k]) for k in {*texts} - {*keys}):
            keys = keys[::-1] if keys[0] in sides[1] or keys[1] in sides[0] else keys
            if (
                rules.joins_instructions
                and keys[0] in sides[0]
                and _is_often_elsewhere(sheet, keys, texts)
            ):
                problem = f"The source in {path} is often blank, and its text in another column"
                raise _unclear(path, sheet, f"{problem}. A + joins two columns", count)
            return keys
    if count == 1 and len(keys := sides[0] or texts) == 1 and not language_of(labels[keys[0]]):
        return keys
    wanted = "source and the target" if count == 2 else "text"
    raise _unclear(path, sheet, f"It is not clear which columns of {path} are the {wanted}", count)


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
        label, found = labels[key], cells[key]
        if side_of(label) is not None or (language_of(label) and label.lower() != "id"):
            return True
        others = sum(bool(_IDENTIFIER.fullmatch(cell) or _CREDIT.search(cell)) for cell in found)
        return others < _MOSTLY * len(found) and not is_about_the_text(label)

    def is_category(key: str) -> bool:
        found = cells[key]
        few = len(set(found)) <= len(found) / 3 and not any(" " in cell for cell in found)
        return labels[key].lower() == "id" or (bool(found) and few)

    texts, filled = list(filter(is_text, labels)), [key for key in labels if cells[key]]
    if len(varied := [key for key in texts if not is_category(key)]) >= 2:
        return varied
    return filled if len(filled) == 2 and not texts else texts


def find_all(sheet: Sheet, names: Sequence[str]) -> list[str]:
    """Return the distinct keys of the columns that `names` identify, skipping unmatched names."""
    return list(dict.fromkeys(filter(None, (_find(sheet, name) for name in names))))


def _asked_for(path: Path, sheet: Sheet, name: str, count: int) -> str:
    """Return the key of a column that `--columns` names, or of several that it joins with +."""
    if key := _find(sheet, name):
        return key
    if "+" in name:
        return JOIN.join(_asked_for(path, sheet, part.strip(), count) for part in name.split("+"))
    language = language_of(name)
    alike = [x for x in sheet.labels.values() if language and language_of(x) == language]
    if len(alike) > 1:
        # TMX's tags are kept in lower case.
        names = (
            re.sub("-[a-z]{2}$", lambda m: m[0].upper(), shortened(x)) for x in alike[:_LISTED]
        )
        problem = f"--columns asks for {name!r}, which in {path} could be {' or '.join(names)}"
        raise _unclear(path, sheet, problem, count)
    raise _unclear(path, sheet, f"--columns asks for {name!r}, which {path} lacks", count)


def _is_often_elsewhere(sheet: Sheet, keys: list[str], texts: list[str]) -> bool:
    """Return whether many rows have a target, no source, and a sentence in a third column."""
    rows = (
        row.cells for row in sheet.sample if not row.cells.get(keys[0]) and row.cells.get(keys[1])
    )
    others = {*texts} - {*keys}
    return (
        sum(any(" " in row.get(key, "") for key in others) for row in rows) > len(sheet.sample) / 5
    )


def _refuse_instructions(path: Path, sheet: Sheet, count: int) -> None:
    """In data for instruction tuning, a source has two parts, and either alone would lose text."""
    named = {label.lower(): label for label in sheet.labels.values()}
    task, detail = (next(filter(None, map(named.get, each)), None) for each in (_TASKS, _DETAILS))
    if task and detail:
        targets = [label for label in named.values() if side_of(label) == 1] or ["TARGET"]
        columns = ",".join([f"{task}+{detail}", shortened(targets[0])][:count])
        raise InputError(
            f"{path} has both {task!r} and {detail!r}, so it is not clear what the source is. Name "
            f"it with --columns, which can join the two: --columns {columns}."
        )


def _find(sheet: Sheet, name: str) -> str | None:
    """Find a column by its name, the last part of its name, its number from 1 or its language."""
    keys, folded = list(sheet.labels), name.strip().casefold()
    labels = {key: label.casefold().replace("_", "-") for key, label in sheet.labels.items()}
    folded, language = folded.replace("_", "-"), language_of(name)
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
    first, lines = sheet.sample[0], [f"{problem}. Line {sheet.sample[0].line} has:"]
    for number, (key, label) in enumerate(list(sheet.labels.items())[:_LISTED], start=1):
        name = f" ({shortened(label)})" if label else ""
        lines.append(f"  {number}{name}: {shortened(first.cells.get(key, ''))}")
    example = "--columns 1,2, the source first" if count == 2 else "--columns 1"
    return InputError("\n".join([*lines, f"Give their names or numbers, as in {example}."]))
