"""Which columns of a table are the source and the target. If that is unclear, it is an error."""

import re
from collections.abc import Sequence
from pathlib import Path

from scrimp.errors import InputError
from scrimp.text._reading import shortened
from scrimp.text.tables._labels import is_about_the_text, language_of, side_of
from scrimp.text.tables._rows import Sheet

_CREDIT = re.compile(r"\bCC[- ]?(BY|0)|attribution:|tatoeba\.org|^https?://|©", re.IGNORECASE)
_IDENTIFIER = re.compile(r"[\W\d_]*|[!-~]{0,80}\d[!-~]{0,80}")
_MOSTLY = 0.9
_LISTED = 8


def choose(
    path: Path, sheet: Sheet, asked: Sequence[str], languages: Sequence[str], count: int
) -> list[str]:
    """The keys of the columns that are `asked` for, are in the `languages`, or alone hold text."""
    if asked:
        if len(keys := find_all(sheet, asked[:count])) < count:
            wanted = " and ".join(map(repr, asked[:count]))
            raise _unclear(path, sheet, f"--columns asks for {wanted}, which {path} lacks", count)
        return keys
    if len(keys := find_all(sheet, languages)) == count:
        return keys
    texts = text_columns(sheet)
    sides = [[key for key in texts if side_of(sheet.labels[key]) == side] for side in (0, 1)]
    if all(len(keys) == 1 for keys in sides[:count]):
        return [keys[0] for keys in sides[:count]]
    named = [key for key in texts if language_of(sheet.labels[key])]
    for keys in (named, texts):
        if len(keys) == count:
            backwards = keys[0] in sides[1] or keys[-1] in sides[0]
            return keys[::-1] if backwards else keys
    wanted = "source and the target" if count == 2 else "text"
    raise _unclear(path, sheet, f"It is not clear which columns of {path} are the {wanted}", count)


def text_columns(sheet: Sheet) -> list[str]:
    """Those that are not empty, and hold neither numbers, credits nor one value throughout."""
    cells: dict[str, list[str]] = {key: [] for key in sheet.labels}
    for row in sheet.sample:
        for key, cell in row.cells.items():
            if cell and key in cells:
                cells[key].append(cell)
    filled = [key for key, found in cells.items() if found]

    def is_text(key: str) -> bool:
        found = cells[key]
        others = sum(bool(_IDENTIFIER.fullmatch(c) or _CREDIT.search(c)) for c in found)
        constant = len(found) > 2 and len(set(found)) == 1 and varied
        return others < _MOSTLY * len(found) and not constant

    varied = sum(len(set(cells[key])) > 1 for key in filled) > 1
    texts = [key for key in filled if is_text(key) and not is_about_the_text(sheet.labels[key])]
    return filled if len(filled) == 2 and not texts else texts


def find_all(sheet: Sheet, names: Sequence[str]) -> list[str]:
    """The keys of those that name a column of their own."""
    return list(dict.fromkeys(filter(None, (_find(sheet, name) for name in names))))


def _find(sheet: Sheet, name: str) -> str | None:
    """By its name, the last part of its name, its number from 1, or its language."""
    keys, folded = list(sheet.labels), name.strip().casefold()
    labels = {key: label.casefold().replace("_", "-") for key, label in sheet.labels.items()}
    folded, language = folded.replace("_", "-"), language_of(name)
    for found in (
        [key for key in keys if labels[key] == folded],
        [key for key in keys if labels[key].rpartition(".")[2] == folded],
        [key for number, key in enumerate(keys, start=1) if str(number) == folded],
        [key for key in keys if language and language_of(sheet.labels[key]) == language],
    ):
        if len(found) == 1:
            return found[0]
    return None


def _unclear(path: Path, sheet: Sheet, problem: str, count: int) -> InputError:
    if not sheet.sample:
        return InputError(f"{path} has no rows. Give a file with text in it.")
    first, lines = sheet.sample[0], [f"{problem}. Line {sheet.sample[0].line} has:"]
    for number, (key, label) in enumerate(list(sheet.labels.items())[:_LISTED], start=1):
        name = f" ({shortened(label)})" if label else ""
        lines.append(f"  {number}{name}: {shortened(first.cells.get(key, ''))}")
    example = "--columns 1,2, the source first" if count == 2 else "--columns 1"
    return InputError("\n".join([*lines, f"Give their names or numbers, as in {example}."]))
