"""The languages that a catalogue states, and those of the translation that goes into it."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

from scrimp.errors import InputError
from scrimp.text._language_names import OPUS_CODES, code_named
from scrimp.text._reading import shortened
from scrimp.text._sources import Direction
from scrimp.text.tabular._labels import side_of
from scrimp.text.tabular._languages import CODES

if TYPE_CHECKING:
    from langcodes import Language

UNDETERMINED = "und"
_LONGEST = 40
_GETTEXT_SCRIPTS = {"latin": "Latn", "cyrillic": "Cyrl", "devanagari": "Deva"}
_CODE_IN_PREFIX = re.compile(r"<2([\w-]+)>|>>([\w-]+)<<")  # MADLAD-400's and Marian's
_WORD_IN_PREFIX = re.compile(r"\w+")
_SHORTEST_NAME = 4  # shorter words, such as "it" and "no", only look like codes


def tag_of(name: str) -> str | None:
    """Return the BCP 47 tag of a name such as `French`, `zho_Hant` or `sr@latin`, if it has one."""
    language = _parsed(name)
    return language.to_tag() if language else None


def differ(first: str, second: str) -> bool:
    """Return whether both names are known, and are of different languages or scripts."""
    ours = _parsed(first)
    theirs = _parsed(second)
    if ours is None or theirs is None:
        return False
    if {ours.language, theirs.language} == {"no", "nb"}:  # Norwegian is mostly written as Bokmål
        return False
    if ours.language != theirs.language:
        return True
    # A region implies a script, as in zh-TW. A bare language leaves it open.
    if all(each.script or each.territory for each in (ours, theirs)):
        return ours.maximize().script != theirs.maximize().script
    return False


def require_languages(path: Path, stated: Direction, direction: Direction) -> None:
    """Refuse a file that states other languages than the translation's."""
    for side, theirs, ours in zip(("from", "to"), stated, direction, strict=True):
        if differ(theirs, ours):
            raise InputError(
                f"{path} asks for a translation {side} {shortened(theirs)}, but this one is {side} "
                f"{ours}. Give another --{side}, --prefix, model or file, or correct its language."
            )


def with_prefix(direction: Direction, prefix: str) -> Direction:
    """Return the languages of a translation. A prefix that names one decides what is written."""
    source, target = map(_decided, _named_in(prefix), direction)
    return source, target


def _decided(named: str, own: str) -> str:
    """Keep the model's own name if it agrees with the prefix's, as it may add a region."""
    if named and (differ(named, own) or not tag_of(own)):
        return named
    return own


def _named_in(prefix: str) -> Direction:
    """Return the languages of a prefix such as "translate English to French: ", or blanks."""
    code = _CODE_IN_PREFIX.search(prefix)
    if code:
        return "", tag_of(code[1] or code[2]) or ""
    source = ""
    target = ""
    is_target = False
    for word in _WORD_IN_PREFIX.findall(prefix.lower()):
        if word in ("to", "into", "from"):
            is_target = word != "from"
        elif word in CODES and len(word) >= _SHORTEST_NAME and is_target:
            target = CODES[word]
        elif word in CODES and len(word) >= _SHORTEST_NAME:
            source = CODES[word]
    return (source, target) if target else ("", "")


def _parsed(name: str) -> "Language | None":
    from langcodes import Language  # its tables are slow to load, and plain lines need none

    # Names such as src and trg are also the codes of small languages.
    if len(name) > _LONGEST or side_of(name) is not None:
        return None
    name, _, variant = OPUS_CODES.get(name, name).partition("@")
    code, *rest = re.split("[-_]", name.partition(".")[0].removesuffix("_XX"))
    try:
        found = Language.get("-".join([code_named(code) or code, *rest]))
    except ValueError:
        return None
    if not found.language or not found.is_valid():
        return None
    script = _GETTEXT_SCRIPTS.get(variant, found.script)
    if script == "Hang":  # NLLB's name for Korean's usual script
        script = None
    language = found.prefer_macrolanguage().language
    return Language.make(language, script=script, territory=found.territory).simplify_script()
