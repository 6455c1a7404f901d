"""`--glossary`: terms, and the translations that they must have."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from scrimp.errors import InputError
from scrimp.text._reading import clean, fault, shortened
from scrimp.text._sources import Direction, FileName, Reading, paired_files, read_together
from scrimp.text.documents._patterns import WORDS
from scrimp.text.documents._protected import Span

MOST_CHARS = 2**20
_BYTES_PER_BYTE = 100  # of its file, for the shortest terms
_COMPRESSION = 8  # allowed for in any file but a plain table, as it may be compressed


class Glossary:
    """Terms are found as whole words, and the longest wins.

    A term in capitals, such as US, matches only capitals. Any other matches in any letter case.
    """

    def __init__(self, entries: Iterable[tuple[int, str, str]], name: object) -> None:
        self._terms: dict[tuple[str, ...], str] = {}
        chars = 0
        for line, term, translation in entries:
            chars += len(term) + len(translation)
            if chars > MOST_CHARS:
                raise fault(
                    str(name), line, f"a glossary may have {MOST_CHARS:,} characters. Shorten it."
                )
            spelled = _words if term.isupper() else _key
            key = spelled(clean(term))
            translation = clean(translation)
            if not key or not translation:
                raise fault(str(name), line, "a term or its translation is missing. Add it.")
            if self._terms.setdefault(key, translation).casefold() != translation.casefold():
                raise fault(str(name), line, f"{shortened(term)!r} has two translations. Keep one.")
        self._lengths = sorted(set(map(len, self._terms)), reverse=True)

    @staticmethod
    def of(
        terms: FileName | Mapping[str, str], direction: Direction, encoding: str = "utf-8"
    ) -> "Glossary":
        """Read a mapping, or a table whose columns are chosen as for training."""
        if isinstance(terms, Mapping):
            if not all(isinstance(text, str) for entry in terms.items() for text in entry):
                raise InputError("glossary must map each term to its translation, as strings.")
            return Glossary(((n, *entry) for n, entry in enumerate(terms.items(), 1)), "glossary")
        if not Path(terms).is_file():
            raise InputError(f"There is no glossary {terms}. Check the path.")
        files = paired_files([terms], "--glossary", Reading(encoding), direction)
        blocks = read_together(files, encoding)
        return Glossary(
            (row for b in blocks for row in zip(b.numbers, *b.sides, strict=True)), terms
        )

    def spans(self, text: str) -> list[Span]:
        words = list(WORDS.finditer(text))
        spellings = _words(text), _key(text)
        found = []
        at = 0
        while at < len(words):
            length, translation = self._longest_at(at, spellings)
            if translation:
                end = words[at + length - 1].end()
                found.append(Span(words[at].start(), end, "term", translation))
            at += length
        return found

    def _longest_at(self, at: int, spellings: Iterable[tuple[str, ...]]) -> tuple[int, str | None]:
        for length in self._lengths:
            for words in spellings:
                if at + length <= len(words) and words[at : at + length] in self._terms:
                    return length, self._terms[words[at : at + length]]
        return 1, None


def glossary_bytes(path: Path | None) -> int:
    if path is None or not path.is_file():
        return 0
    size = path.stat().st_size
    if path.suffix not in (".tsv", ".csv"):
        size *= _COMPRESSION
    return _BYTES_PER_BYTE * min(MOST_CHARS, size)


def has_term(translation: str, term: str, count: int) -> bool:
    """A term that has a capital, as a name does, must have its own letter case."""
    spelled = _key if term.islower() else _words
    words = spelled(translation)
    wanted = spelled(term)
    return sum(words[at : at + len(wanted)] == wanted for at in range(len(words))) >= count


def _words(text: str) -> tuple[str, ...]:
    return tuple(WORDS.findall(text.replace("\u2019", "'")))


def _key(text: str) -> tuple[str, ...]:
    return tuple(word.casefold() for word in _words(text))
