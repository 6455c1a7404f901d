"""Where the values of valid JSON are in its text, and where a new one goes."""

import re
import sys
from collections.abc import Iterator
from itertools import count
from json import dumps
from typing import NamedTuple

from scrimp.text.tabular._json_lines import key_within, row_decoder

Steps = tuple[str | int, ...]  # the way to a value: names in objects, and numbers from 1 in arrays

_GAP = re.compile(r"[\s,:\ufeff]*+")
_DECODER = row_decoder()


class Member(NamedTuple):
    """A value with its place. The text from `after` to `start` is its comma and its name."""

    name: str | int
    value: object
    after: int
    start: int
    end: int


class Slot(NamedTuple):
    """The text that a new string replaces, and what is written around the string."""

    start: int
    end: int
    before: str
    after: str


class NoPlace(Exception):
    """A value that is already there stands in the way. The argument is the way to it."""


def members(text: str, at: int = 0, *, named: bool = False) -> Iterator[Member]:
    """Yield the values from `at` up to a closing bracket, or to the end of the text."""
    for number in count(1):
        start = _past_gap(text, at)
        if text[start : start + 1] in ("]", "}", ""):
            return
        name = number
        if named:
            name, end = _DECODER.raw_decode(text, start)
            start = _past_gap(text, end)
        value, end = _DECODER.raw_decode(text, start)
        yield Member(name, value, at, start, end)
        at = end


def leaves(value: object, key: str = "", steps: Steps = ()) -> Iterator[tuple[str, Steps]]:
    """Yield the key of each value that holds no others, even null, with the way to it."""
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value, start=1)
        for name, item in items:
            yield from leaves(item, key_within(key, name), (*steps, name))
    else:
        yield key, steps


def slot_at(text: str, row: Member, steps: Steps) -> Slot:
    """Return how to put a string at `steps`, in place of a blank or as a new member."""
    owner = row
    for depth, name in enumerate(steps):
        if owner.value is None:
            return _slot(owner.start, owner.end, "", steps, depth)
        is_named = isinstance(name, str)
        if not isinstance(owner.value, dict if is_named else list):
            raise NoPlace(steps[:depth])
        last = None
        for member in members(text, owner.start + 1, named=is_named):
            if member.name == name:
                owner = member
                break
            last = member
        else:
            if isinstance(owner.value, list) and name != len(owner.value) + 1:
                raise NoPlace(steps[:depth])
            at = last.end if last else owner.start + 1
            return _slot(at, at, _lead(text, last, name), steps, depth + 1)
    if not isinstance(owner.value, str | None):
        raise NoPlace(steps)
    return Slot(owner.start, owner.end, "", "")


def _slot(start: int, end: int, lead: str, steps: Steps, depth: int) -> Slot:
    """Return a slot that also writes the objects of `steps`, from `depth` on."""
    missing = steps[depth:]
    if not all(isinstance(name, str) for name in missing):
        raise NoPlace(steps[:depth])
    opening = "".join(f"{{{dumps(name, ensure_ascii=False)}: " for name in missing)
    return Slot(start, end, sys.intern(lead + opening), "}" * len(missing))


def _lead(text: str, last: Member | None, name: str | int) -> str:
    """Return what comes before a new value, spaced as that before the `last` one is."""
    written = text[last.after : last.start] if last else ""
    comma, _, rest = written.partition('"')
    colon = rest.rpartition('"')[2] or ": "
    if last and "," not in comma:
        is_spaced = isinstance(name, str) and colon.endswith(" ")
        comma = f",{comma or ' '}" if is_spaced else f",{comma}"
    if isinstance(name, int):
        return comma
    return comma + dumps(name, ensure_ascii=False) + colon


def _past_gap(text: str, at: int) -> int:
    gap = _GAP.match(text, at)
    return gap.end() if gap else at
