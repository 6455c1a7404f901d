"""Matching the names that people give languages to a model's own codes."""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

from scrimp.errors import InputError
from scrimp.text._language_names import OPUS_CODES, code_named
from scrimp.text.tabular._languages import CODES

if TYPE_CHECKING:  # its tables are slow to load, and most models have no codes
    from langcodes import Language

_MOST_SHOWN = 8  # codes in a message
_MOST_SIMILAR = 5  # of those, for their spelling alone
_LEAST_SIMILARITY = 0.4  # below difflib's default, as one wrong letter is half of a short code
_LONGEST_CODE = 3  # letters; a longer word may be a language's name
_SAME_SCRIPTS = {"Kore": "Hang"}  # Korean's usual script is Hangul with a few Han characters


def bare(code: str) -> str:
    """Return a code without the marks that make it a token."""
    return code.strip("<>_")


def matching(name: str, codes: Collection[str]) -> list[str]:
    """Return the codes that `name` may stand for."""
    spelled = spelled_as(name, codes)
    if spelled:
        return spelled
    from langcodes import Language

    wanted = _parsed(name)
    if wanted is None:
        return []
    found = same_languages(wanted, {code: _parsed(code) for code in codes})

    def prefer(part: str, value: str | None) -> None:
        fitting = {code: each for code, each in found.items() if getattr(each, part) == value}
        if fitting:
            found.clear()
            found.update(fitting)

    if wanted.script or wanted.territory:  # a territory implies a script, as in zh-TW
        has_several_scripts = len({_script(each) for each in found.values()}) > 1
        found = {code: each for code, each in found.items() if _script(each) == _script(wanted)}
        if wanted.territory:
            prefer("territory", wanted.territory)
        # A code that leaves its script open was trained on a mixture, as cmn is beside cmn_Hans.
        script = wanted.maximize().script
        prefer("script", script)
        if has_several_scripts:  # zh_CN names a script too
            prefer("territory", Language.make(wanted.language, script=script).maximize().territory)
    prefer("territory", None)
    prefer("language", wanted.language)
    prefer("script", wanted.script)
    return list(found)


def spelled_as(name: str, codes: Collection[str]) -> list[str]:
    """Return the codes that are `name`, in any case and with either kind of dash."""
    found = [code for code in codes if folded(code) == folded(name)]
    # Some OPUS-MT models have both pt_br and pt_BR.
    same_case = [code for code in found if bare(code) == bare(name).replace("-", "_")]
    return same_case or found


def code_for(name: str, codes: Collection[str]) -> str:
    """Return the one code that `name` stands for, or raise `InputError` with the near matches."""
    found = matching(name, codes)
    if len(found) == 1:
        return found[0]
    if found:
        raise InputError(f"The language {name!r} may be {_listed(found)}. Name one of those.")
    by_spelling = {folded(code): code for code in codes}
    near = matching(re.split("[-_]", bare(name))[0], codes)
    similar = difflib.get_close_matches(folded(name), by_spelling, _MOST_SIMILAR, _LEAST_SIMILARITY)
    near += (by_spelling[each] for each in similar)
    raise InputError(
        f"The model has no language {name!r}. The nearest are {_listed(near or list(codes))}. Name "
        "one of its own, or train it with --add-language."
    )


def is_same_language(first: str, second: str) -> bool:
    if matching(first, [second]):
        return True
    # A model without codes that is said to read zh reads zh-TW, as far as anything tells.
    ours = _parsed(first)
    theirs = _parsed(second)
    if ours is None or theirs is None or ours.script or theirs.script or theirs.territory:
        return False
    return _macro(ours) == _macro(theirs)


def is_language(name: str) -> bool:
    """Return whether `name` is one language, and not a family of them or a file's suffix."""
    language = _parsed(name)
    return language is not None and _macro(language) in CODES


def folded(code: str) -> str:
    return bare(code).lower().replace("-", "_")


def same_languages(wanted: Language, codes: Mapping[str, Language | None]) -> dict[str, Language]:
    """Return the codes that have the language of `wanted`, in any script or territory."""
    return {code: each for code, each in codes.items() if each and _macro(each) == _macro(wanted)}


def standard(name: str) -> Language | None:
    """Return the language that has this standard code, or this name."""
    from langcodes import Language

    tag = name.removesuffix("_XX")  # mBART's mark for any territory
    if len(tag) > _LONGEST_CODE:
        tag = CODES.get(tag.lower(), tag)
    with suppress(ValueError):
        language = Language.get(tag)
        if language.language and language.is_valid() and not language.extlangs:
            return language
    return None


def _parsed(name: str) -> Language | None:
    code = OPUS_CODES.get(folded(name), bare(name))
    return standard(code) or standard(code_named(code) or code)


def _script(language: Language) -> str:
    """Return the script that is stated, or else the usual one."""
    script = str(language.maximize().script)
    return _SAME_SCRIPTS.get(script, script)


def _macro(language: Language) -> str | None:
    """Return the language that this one usually stands for, as Mandarin does for Chinese."""
    return language.prefer_macrolanguage().language


def _listed(codes: list[str]) -> str:
    return ", ".join(map(bare, list(dict.fromkeys(codes))[:_MOST_SHOWN]))
