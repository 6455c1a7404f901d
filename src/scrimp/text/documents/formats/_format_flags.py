"""Checking a translation against a PO message's format flag, such as `c-format`.

A translation passes if it has the very directives of its source, and no stray sign that starts
one. That is stricter than msgfmt, and needs no knowledge of each language's types.
"""

import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

_PRINTF = r"""
    %%
  | %(?:\([^()%]*\))?(?:[^A-Za-z%@<{]|I)*+
    (?:<[^<>%]*>[-+\d.]*[a-z]? | \{[^{}%]*\} | [hjlLqtTvVzZ]*+[A-Za-z@%]?)
"""
_BRACES = r"\{\{ | \}\} | \{[^{}]*+\}? | \}"
_NUMBERED = r"%L?\d+"
_TILDES = r"~(?:'.|[-+\d,\#vV:@])*+.?"
_DIRECTIVES = {
    **dict.fromkeys(["python-brace", "perl-brace", "csharp", "c++", "rust"], _BRACES),
    **dict.fromkeys(["qt", "kde"], _NUMBERED),
    **dict.fromkeys(["lisp", "scheme"], _TILDES),
    **dict.fromkeys(["smalltalk", "ycp"], "%.?"),
    "java": r"'' | '[^']*+'? | \{[^{}]*+\}? | \}",
    "kde-kuit": rf"{_NUMBERED} | <[^<>]*+>? | &\#?\w*+;?",
    "qt-plural": "%L?n",
    "sh": r"\$(?:\{[^{}]*+\}?|\w*)",
}
_MOST_KINDS = 8  # each is one more pass over the message, and no real one has more than a few
_LITERALS = "%%", "''"
_NAMES_ITS_ARGUMENT = re.compile(r"%\d+\$.*|%\(.*|%L?\d+|\{\w[^{}]*\}|\$.+")
_BY_NUMBER = re.compile(r"%\d+\$")
# For these, msgfmt lets the form for a single number leave out arguments.
_MAY_OMIT = {"c", "python", "python-brace", "java", "csharp", "php", "javascript", "qt-plural"}


class Directives(NamedTuple):
    in_order: list[str]
    in_any_order: Counter[str]


def formats_of(flags: Iterable[str]) -> list[str]:
    """Return the kinds of format string that the flags claim, such as "c" for `c-format`."""
    claims = (flag for flag in flags if not flag.startswith(("no-", "impossible-")))
    found = (re.fullmatch("(?:possible-)?([a-z+-]{1,20})-format", flag) for flag in claims)
    return list(dict.fromkeys(each[1] for each in found if each))[:_MOST_KINDS]


def directives(kind: str, text: str) -> Directives:
    found = Directives([], Counter())
    every = re.findall(_DIRECTIVES.get(kind, _PRINTF), text, re.VERBOSE | re.DOTALL)
    for directive in every:
        if _NAMES_ITS_ARGUMENT.fullmatch(directive):
            found.in_any_order[directive] += 1
        elif directive not in _LITERALS:
            found.in_order.append(directive)
    if found.in_order and any(map(_BY_NUMBER.match, found.in_any_order)):
        return Directives(every, Counter())  # in Lisp, %s takes the argument after the last one
    return found


def passes(kind: str, source: str, translation: str, *, may_omit: bool = False) -> bool:
    """Return whether a program can format `translation` with the arguments of `source`."""
    wanted = directives(kind, source)
    found = directives(kind, translation)
    if found == wanted:
        return True
    if not may_omit or kind not in _MAY_OMIT or found.in_order:
        return False
    if wanted.in_order and kind == "python":  # it raises an error if one of a tuple is left over
        return False
    if any(map(_BY_NUMBER.match, found.in_any_order)):  # printf cannot skip an argument
        return False
    return found.in_any_order <= wanted.in_any_order


def has_only_apostrophes(java_source: str) -> bool:
    """Return whether a Java message quotes nothing, so that each `''` is an apostrophe."""
    return "'" not in java_source.replace("''", "")
