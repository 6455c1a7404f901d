"""Matching the names that people give languages to a model's own codes."""

import difflib
import re
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from langcodes import Language

from scrimp.errors import InputError
from scrimp.text.tabular._languages import CODES

_MOST_SHOWN = 8


class CodeForm(NamedTuple):
    """How a family of models writes a language's code as a token."""

    pattern: str
    template: str
    example: str

    def matches(self, token: str) -> bool:
        return bool(re.fullmatch(self.pattern, token))


NLLB = CodeForm(r"[a-z]{3}_[A-Z][a-z]{3}", "{}", "myv_Cyrl")
MBART = CodeForm(r"[a-z]{2,3}_[A-Z]{2}", "{}", "myv_RU")
M2M100 = CodeForm(r"__[a-z]{2,3}(_\w+)?__", "__{}__", "myv")
MARIAN = CodeForm(r">>[\w-]+<<", ">>{}<<", "myv")


def bare(code: str) -> str:
    """Return a code without the marks that make it a token."""
    return code.strip("<>_")


def matching(name: str, codes: Collection[str]) -> list[str]:
    """Return the codes that `name` may stand for."""
    if exact := [code for code in codes if _folded(code) == _folded(name)]:
        return exact
    if (wanted := _parsed(name)) is None:
        return []
    known = {code: language for code in codes if (language := _parsed(code))}
    found = {code: each for code, each in known.items() if _macro(each) == _macro(wanted)}
    if wanted.script or (wanted.territory and len(found) > 1):
        script = wanted.maximize().script
        found = {code: each for code, each in found.items() if each.maximize().script == script}
    preferences = [("territory", wanted.territory), ("territory", None)]
    for part, value in [*preferences, ("language", wanted.language), ("script", wanted.script)]:
        found = {c: each for c, each in found.items() if getattr(each, part) == value} or found
    return list(found)


def code_for(name: str, codes: Collection[str]) -> str:
    """Return the one code that `name` stands for, or raise `InputError` with the near matches."""
    if len(found := matching(name, codes)) == 1:
        return found[0]
    if found:
        raise InputError(f"The language {name!r} may be {_listed(found)}. Name one of those.")
    by_spelling = {_folded(code): code for code in codes}
    near = matching(re.split("[-_]", bare(name))[0], codes)
    near += (
        by_spelling[each] for each in difflib.get_close_matches(_folded(name), by_spelling, 5, 0.4)
    )
    raise InputError(
        f"The model has no language {name!r}. The nearest are {_listed(near or list(codes))}. Name "
        "one of its own, or train it with --add-language."
    )


def is_same_language(first: str, second: str) -> bool:
    return bool(matching(first, [second]))


def is_language(name: str) -> bool:
    """Return whether `name` is one language, and not a family of them or a file's suffix."""
    language = _parsed(name)
    return language is not None and _macro(language) in CODES


def _folded(code: str) -> str:
    return bare(code).lower().replace("-", "_")


def _parsed(name: str) -> Language | None:
    tag = bare(name).removesuffix("_XX")  # mBART's mark for any territory
    with suppress(ValueError):
        language = Language.get(tag if len(tag) < 4 else CODES.get(tag.lower(), tag))
        if language.language and language.is_valid() and not language.extlangs:
            return language
    return None


def _macro(language: Language) -> str | None:
    """Return the language that this one usually stands for, as Mandarin does for Chinese."""
    return language.prefer_macrolanguage().language


def _listed(codes: list[str]) -> str:
    return ", ".join(map(bare, list(dict.fromkeys(codes))[:_MOST_SHOWN]))
