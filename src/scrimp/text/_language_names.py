"""The code of a language that a user or a catalogue names in words."""

from functools import lru_cache

from scrimp.text.tabular._languages import CODES

# OPUS has these from OpenSubtitles, and no standard does.
OPUS_CODES = {"pob": "pt-BR", "zhs": "zh-Hans", "zht": "zh-Hant"}
_LONGEST_CODE = 3  # letters. A word this short is a code, even if it is another language's name.


def code_named(name: str) -> str | None:
    """Return the standard code for a name such as `Deutsch`, `Wolof` or `Cebuano`, in any case."""
    name = name.lower()
    if name in CODES:
        return CODES[name]
    if len(name) <= _LONGEST_CODE:
        return None
    return _registered(name)


@lru_cache(256)
def _registered(name: str) -> str | None:
    """Search the IANA registry that comes with langcodes, an entry at a time.

    `langcodes.find` needs a further package of names, in hundreds of languages.
    """
    from langcodes.registry_parser import parse_registry

    for entry in parse_registry():  # type: ignore[no-untyped-call]
        if entry["Type"] != "language" or "Deprecated" in entry:
            continue
        if name in map(str.lower, entry["Description"]):
            return str(entry["Subtag"])
    return None
