"""Adding the units of one XLIFF file to another, whose own units stay."""

import copy
from collections import Counter
from typing import Any

from scrimp.text.documents.formats._xliff_inline import Tagged
from scrimp.text.tabular._catalogues import is_translatable, is_translated

_UNITS = "{*}trans-unit", "{*}unit"
_LONGEST_INDENT = 200  # each new child repeats it, so a longer one could swell the file

_Key = tuple[str | None, int]


def merge_xliff(earlier: Any, new: Any) -> bool:
    """Add to the root `earlier` what it lacks. Return whether all that it had is still there."""
    own_files = _by_key(earlier.findall("{*}file"), "id", "original")
    new_files = _by_key(new.findall("{*}file"), "id", "original")
    if len(own_files) == len(new_files) == 1:  # tools name a lone file as they please
        new_files = dict(zip(own_files, new_files.values(), strict=True))
    holds_all = True
    for key, file in new_files.items():
        if key in own_files:
            holds_all &= _merge_units(own_files[key], file)
        else:
            _append(earlier, copy.deepcopy(file))
    return holds_all


def _merge_units(own_file: Any, new_file: Any) -> bool:
    known = _by_key(list(own_file.iter(*_UNITS)), "id", "resname")
    body = own_file.find("{*}body")
    holds_all = True
    for key, unit in _by_key(list(new_file.iter(*_UNITS)), "id", "resname").items():
        own = known.get(key)
        if own is None:
            _append(own_file if body is None else body, _copied(unit))
        elif _sources(own) != _sources(unit) or (_has_target(unit) and not _has_target(own)):
            replacement = _copied(unit)
            replacement.tail = own.tail
            own.getparent().replace(own, replacement)
            holds_all = False
    return holds_all


def _by_key(elements: list[Any], name: str, other_name: str) -> dict[_Key, Any]:
    """Key elements by an attribute. Those that share its value are told apart by their order."""
    seen: Counter[str | None] = Counter()
    found = {}
    for element in elements:
        value = element.get(name) or element.get(other_name)
        seen[value] += 1
        found[value, seen[value]] = element
    return found


def _own_sources(unit: Any) -> list[Any]:
    return [*unit.findall("{*}source"), *unit.findall("{*}segment/{*}source")]


def _sources(unit: Any) -> str:
    """Return a unit's source, whatever its segments and its wrapping."""
    return "".join(word for each in _own_sources(unit) for word in Tagged(each).text.split())


def _has_target(unit: Any) -> bool:
    return any(is_translated(source.getparent(), source) for source in _own_sources(unit))


def _copied(unit: Any) -> Any:
    """The copy leaves its groups behind, so it takes along whether it is to be translated."""
    copied = copy.deepcopy(unit)
    if not is_translatable(unit):
        copied.set("translate", "no")
    return copied


def _append(parent: Any, child: Any) -> None:
    """Add a last child, indented as the first one is."""
    last = next(parent.iterchildren(reversed=True), None)
    if last is not None:
        child.tail = last.tail
        last.tail = (parent.text or "")[-_LONGEST_INDENT:]
    parent.append(child)
