"""Inferring a column's language and role from its name."""

import re

from scrimp.text.tabular._languages import CODES

_SOURCE = {"source", "src", "input", "original", "question", "prompt", "quelle"}
_TARGET = {"target", "tgt", "trg", "output", "translation", "translated", "reference", "ref"}
_TARGET |= {"answer", "completion", "response", "ziel", "cible"}
_TEXT = {"text", "texts", "sentence", "sentences", "words", "segment", "phrase", "column", "col"}
_ABOUT = {"index", "idx", "key", "uid", "uuid", "row", "line", "num", "number", "unnamed", "score"}
_ABOUT |= {"attribution", "author", "credit", "credits", "licence", "license", "url", "date"}
_ABOUT |= {"comment", "comments", "note", "notes", "domain", "split", "tag", "tags", "meta"}
_ABOUT |= {"metadata", "lang", "language", "topic", "category", "context"}
_TAGGED = re.compile(r"([A-Za-z]{2,3})[-_]([A-Za-z]{2}|[A-Z][a-z]{3}|\d{3})")  # en-US, eng_Latn
_LONGEST = 40


def language_of(label: str) -> str | None:
    """Return the two-letter code that a label such as `en-US`, `French` or `text_de` names."""
    last = label.rpartition(".")[2]
    if (tagged := _TAGGED.fullmatch(last)) and tagged[1].lower() in CODES:
        return CODES[tagged[1].lower()]
    if is_about_the_text(label):
        return None
    plain = re.sub(r"(?<=\w) ?\(.*", "", label) if CODES.keys() & _words(label)[:1] else label
    found = {CODES.get(word) for word in _words(plain) if word not in _TEXT | _SOURCE | _TARGET}
    return found.pop() if len(found) == 1 else CODES.get(last.lower())


def side_of(label: str) -> int | None:
    """Return 0 if the label names a source, 1 if it names a target, and otherwise None."""
    words = set(_words(label.rpartition(".")[2]))
    if is_about_the_text(label) or not words & (_SOURCE | _TARGET):
        return None
    return 0 if words & _SOURCE else 1


def is_about_the_text(label: str) -> bool:
    """Return whether the label names metadata, such as an index, an author or a licence.

    `id` alone does not count: it may be Indonesian, and only the other columns can tell.
    """
    words = _words(label)
    return bool(_ABOUT & set(words)) or (len(words) > 1 and words[-1] == "id" and "." not in label)


def may_be_text(label: str) -> bool:
    """Return whether a column with this label could be a source or a target in any file."""
    return bool(_TEXT & set(_words(label)) or language_of(label) or len(label) <= 3)


def is_label(cell: str) -> bool:
    """Return whether a cell reads as the name of a column rather than as a sentence."""
    if len(cell) > _LONGEST or not re.fullmatch(r"[\w ()\[\]/:-]+", cell):
        return False
    words, known = _words(cell), _SOURCE | _TARGET | _TEXT | _ABOUT
    named = bool(known & set(words)) and all(word in known or word in CODES for word in words)
    return named or (bool(language_of(cell)) and len(set(words)) == len(words))


def _words(label: str) -> list[str]:
    """Split a label into lower-case words, at non-letters and at camelCase boundaries."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", label[-2 * _LONGEST :])
    return re.findall(r"[^\W\d_]+", spaced.lower())
