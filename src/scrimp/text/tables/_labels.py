"""What the name of a column says about it."""

import locale
import re

_SOURCE = {"source", "src", "input", "original", "from", "quelle"}
_TARGET = {"target", "tgt", "trg", "output", "translation", "translated", "reference", "ref", "to"}
_TARGET |= {"ziel", "cible"}
_TEXT = {"text", "texts", "sentence", "sentences", "words", "segment", "phrase", "column", "col"}
_ABOUT = {"index", "idx", "key", "uid", "uuid", "row", "line", "num", "number", "unnamed", "score"}
_ABOUT |= {"attribution", "author", "credit", "credits", "licence", "license", "url", "date"}
_ABOUT |= {"comment", "comments", "note", "notes", "domain", "split", "tag", "tags", "meta"}
_ABOUT |= {"metadata", "lang", "language"}
# The C library knows the names of many languages, but not of these.
_NAMES = {"chinese": "zh", "hindi": "hi", "ukrainian": "uk", "vietnamese": "vi", "swahili": "sw"}
_NAMES |= {"indonesian": "id", "persian": "fa", "bengali": "bn", "français": "fr", "español": "es"}
_NOT_LANGUAGES = {"to", "c", "posix", "universal"}
_CODE = re.compile(r"([a-z]{2,3}|[A-Z]{2,3})(?:[-_]([A-Za-z]{2}|[A-Za-z]{4}|\d{3}))?")
_LONGEST = 40


def language_of(label: str) -> str | None:
    """The two-letter code that a label such as `en-US`, `French` or `text_de` names."""
    code = _CODE.fullmatch(label.rpartition(".")[2])
    words = [code[1].lower()] if code else [word for word in _words(label) if word not in _TEXT]
    if len(words) > 1 and words[-1] == "id":
        return None
    found = {_language(word) for word in words if word not in _SOURCE | _TARGET}
    return found.pop() if len(found) == 1 else None


def side_of(label: str) -> int | None:
    """0 for a source, and 1 for a target."""
    words = set(_words(label.rpartition(".")[2]))
    return (
        None
        if words & {"id", *_ABOUT}
        else 0
        if words & _SOURCE
        else 1
        if words & _TARGET
        else None
    )


def is_about_the_text(label: str) -> bool:
    """`id` alone may be Indonesian, so only its cells can tell."""
    words = _words(label)
    return bool(_ABOUT & set(words)) or (len(words) > 1 and words[-1] == "id" and "." not in label)


def is_label(cell: str) -> bool:
    """Whether a cell reads as the name of a column rather than as a sentence."""
    if _CODE.fullmatch(cell):
        return True
    if (
        len(cell) > _LONGEST
        or not re.fullmatch(r"[\w ()/:-]+", cell)
        or not (words := _words(cell))
    ):
        return False
    known = _SOURCE | _TARGET | _TEXT | _ABOUT
    plain = len(words) > 1 and not any(word in known or len(word) > 2 for word in words)
    named = (word in known or _language(word) for word in words)
    return not plain and all(named) and (len(cell) > 2 or cell.lower() == "id")


def _words(label: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", label[-2 * _LONGEST :])
    return re.findall(r"[^\W\d_]+", spaced.lower())


def _language(word: str) -> str | None:
    if word in _NOT_LANGUAGES:
        return None
    if len(word) == 2 and word.isascii():
        return word
    code = re.match("([a-z]{2})_", locale.normalize(word)) if len(word) > 3 else None
    return code[1] if code else _NAMES.get(word)
