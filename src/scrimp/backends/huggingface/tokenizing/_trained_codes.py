"""Keeping a trained model's language codes, when the rules that choose codes improve.

A run or an export whose config.json lists no codes has those that the first rules give.
"""

from collections.abc import Collection, Iterable

from scrimp.backends.huggingface.tokenizing._languages import (
    bare,
    folded,
    same_languages,
    standard,
)

CODES_KEY = "scrimp_codes"  # in config.json: the code for the name of each trained language


def first_codes(names: Iterable[str], codes: Collection[str]) -> dict[str, str]:
    """Return the code that the first rules give each name, for the names that they accept."""
    matches = {name: _first_matching(name, codes) for name in names}
    return {name: found[0] for name, found in matches.items() if len(found) == 1}


def _first_matching(name: str, codes: Collection[str]) -> list[str]:
    """Saved runs depend on these rules, so they must never change."""
    exact = [code for code in codes if folded(code) == folded(name)]
    if exact:
        return exact
    wanted = standard(bare(name))
    if wanted is None:
        return []
    found = same_languages(wanted, {code: standard(bare(code)) for code in codes})
    if wanted.script or (wanted.territory and len(found) > 1):
        script = wanted.maximize().script
        found = {code: each for code, each in found.items() if each.maximize().script == script}
    for part, value in (
        ("territory", wanted.territory),
        ("territory", None),
        ("language", wanted.language),
        ("script", wanted.script),
    ):
        preferred = {code: each for code, each in found.items() if getattr(each, part) == value}
        if preferred:
            found = preferred
    return list(found)
