"""The code of a language that a user or a catalogue names in words."""

from functools import lru_cache

from scrimp.text.tabular._languages import CODES, short_code

# OPUS has these from OpenSubtitles, and no standard does.
OPUS_CODES = {"pob": "pt-BR", "zhs": "zh-Hans", "zht": "zh-Hant"}
_SCRIPT_LETTERS = 4
_HAN = {"hans": "Simplified", "hant": "Traditional"}  # which the registry calls Han alike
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


@lru_cache(256)
def name_of(code: str) -> str:
    """Return a language's name in English, with any script or region, or else `code` as it is."""
    from langcodes.registry_parser import parse_registry

    _, *others = code.replace("_", "-").lower().split("-")
    wanted = [("language", short_code(code))]
    wanted += [("script" if len(part) == _SCRIPT_LETTERS else "region", part) for part in others]
    names = {}
    for entry in parse_registry():  # type: ignore[no-untyped-call]
        key = entry["Type"], entry.get("Subtag", "").lower()
        if key in wanted:
            # The registry adds remarks, as in "Swahili (macrolanguage)".
            names[key] = entry["Description"][0].partition(" (")[0]
    if len(names) < len(wanted):
        return code
    language, *kinds = (names[key] for key in wanted)
    kinds = [_HAN.get(part, kind) for part, kind in zip(others, kinds, strict=True)]
    return f"{language} ({', '.join(kinds)})" if kinds else str(language)
