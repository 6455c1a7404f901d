"""Choosing the column that a table's translations go into."""

import re
from collections import Counter
from typing import NamedTuple

from scrimp.errors import InputError
from scrimp.text._reading import shortened
from scrimp.text._sources import UNNAMED
from scrimp.text.tabular._columns import find_all
from scrimp.text.tabular._labels import TARGET, language_of, side_of
from scrimp.text.tabular._rows import JOIN, Sheet

# Other names of a target, such as `answer` and `output`, may stand above text of another kind.
_FOR_TRANSLATIONS = re.compile("target|tgt|trg|translat|ziel|cible", re.IGNORECASE)


class Wanted(NamedTuple):
    """What the user has said about the target's column."""

    name: str | None  # from --columns
    language: str

    @property
    def label(self) -> str:
        """The name for a new column."""
        if self.name and not self.name.isdecimal():
            return self.name
        return "translation" if self.language in UNNAMED else self.language


def target_key(
    where: str, labels: dict[str, str], filled: Counter[str], source: str, wanted: Wanted
) -> str | None:
    """Return the key of the column to fill, or None if one is to be added.

    `filled` counts the cells of each column that have text.
    """
    sources = source.split(JOIN)
    named = find_all(Sheet(labels, [], iter(())), [wanted.name or wanted.language])
    if named and named[0] not in sources:
        return named[0]
    if wanted.name:
        # `en-GB` finds a source `en` too, but names a new column.
        if named and (wanted.name.isdecimal() or wanted.name == labels[named[0]]):
            raise InputError(f"--columns asks for one column of {where} twice. Name another.")
        return None
    by_role = [key for key in labels if key not in sources and _may_take(labels[key], wanted)]
    if len(by_role) != 1:
        return None
    key = by_role[0]
    if filled[key] and not _FOR_TRANSLATIONS.search(labels[key]):
        is_full = filled[key] >= filled[sources[0]]
        if is_full or wanted.language not in UNNAMED:
            name = "+".join(labels[each] or each for each in sources)
            raise _unclear(where, shortened(name), shortened(labels[key]), wanted)
    return key


def _may_take(label: str, wanted: Wanted) -> bool:
    """Return whether a label names a target, and not one in another language."""
    languages = {language_of(label), language_of(wanted.language)} - {None}
    return side_of(label) == TARGET and len(languages) < 2


def _unclear(where: str, source: str, target: str, wanted: Wanted) -> InputError:
    return InputError(
        f"The column {target!r} of {where} already has text, which may not be translations. To add "
        f"a column, give --columns '{source},{wanted.label}'. To fill the blanks of that one, give "
        f"--columns '{source},{target}'."
    )
