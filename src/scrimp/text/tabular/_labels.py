"""Inferring a column's language and role from its name."""

import re

from scrimp.text.tabular._languages import CODES

SOURCE = 0
TARGET = 1

_SOURCES = {"source", "src", "input", "original", "question", "prompt", "quelle"}
_TARGETS = {"target", "tgt", "trg", "output", "translation", "translated", "reference", "ref"}
_TARGETS |= {"answer", "completion", "response", "ziel", "cible"}
_TEXT = {"text", "texts", "sentence", "sentences", "words", "segment", "phrase", "column", "col"}
_ABOUT = {"index", "idx", "key", "uid", "uuid", "row", "line", "num", "number", "unnamed", "score"}
_ABOUT |= {"attribution", "author", "credit", "credits", "licence", "license", "url", "date"}
_ABOUT |= {"comment", "comments", "note", "notes", "domain", "split", "tag", "tags", "meta"}
_ABOUT |= {"metadata", "lang", "language", "topic", "category", "context"}
_TAGGED = re.compile(r"([A-Za-z]{2,3})[-_]([A-Za-z]{2}|[A-Z][a-z]{3}|\d{3})")  # en-US, eng_Latn
_REMARK = re.compile(r"(?<=\w) ?\(.*")  # as in Portuguese (Brazil)
_LONGEST = 40  # characters in a column's name
_LONGEST_CODE = 3  # so short a name may be that of a language that is not in the table


def language_of(label: str) -> str | None:
    """Return the two-letter code that a label such as `en-US`, `French` or `text_de` names."""
    last = label.rpartition(".")[2]
    tagged = _TAGGED.fullmatch(last)
    if tagged and tagged[1].lower() in CODES:
        return CODES[tagged[1].lower()]
    if is_about_the_text(label):
        return None
    words = _words(label)
    if words and words[0] in CODES:
        words = _words(_REMARK.sub("", label))
    found = {CODES.get(word) for word in words if word not in _TEXT | _SOURCES | _TARGETS}
    if len(found) == 1:
        return found.pop()
    return CODES.get(last.lower())


def side_of(label: str) -> int | None:
    """Return `SOURCE` or `TARGET` if the label names that role, and otherwise None."""
    if is_about_the_text(label):
        return None
    words = set(_words(label.rpartition(".")[2]))
    if words & _SOURCES:
        return SOURCE
    if words & _TARGETS:
        return TARGET
    return None


def is_about_the_text(label: str) -> bool:
    """Return whether the label names metadata, such as an index, an author or a licence.

    `id` alone does not count: it may be Indonesian, and only the other columns can tell.
    """
    words = _words(label)
    is_an_id = len(words) > 1 and words[-1] == "id" and "." not in label
    return is_an_id or not _ABOUT.isdisjoint(words)


def may_be_text(label: str) -> bool:
    """Return whether a column with this label could be a source or a target in any file."""
    return bool(_TEXT & set(_words(label)) or language_of(label) or len(label) <= _LONGEST_CODE)


def is_label(cell: str) -> bool:
    """Return whether a cell reads as the name of a column rather than as a sentence."""
    if len(cell) > _LONGEST or not re.fullmatch(r"[\w ()\[\]/:-]+", cell):
        return False
    words = _words(cell)
    known = _SOURCES | _TARGETS | _TEXT | _ABOUT
    named = bool(known & set(words)) and all(word in known or word in CODES for word in words)
    return named or (bool(language_of(cell)) and len(set(words)) == len(words))


def _words(label: str) -> list[str]:
    """Split a label into lower-case words, at non-letters and at camelCase boundaries."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", label[-2 * _LONGEST :])
    return re.findall(r"[^\W\d_]+", spaced.lower())
