"""Cutting the repetition that a model falls into, and that its source does not have."""

import regex

from scrimp.text.documents._patterns import UNSPACED

_REPEATED_WORDS = regex.compile(r"(?i)\b(\p{L}[^\n]{0,120}?)(?:\W{1,4}\1\b){2,}")
_REPEATS_IN_A_WORD = (
    regex.compile(r"(\p{L}{1,12}?)(?:\1){4,}"),
    regex.compile(rf"({UNSPACED}.{{1,40}}?)(?:\1){{2,}}"),
)
_ANY_REPEAT = (
    regex.compile(r"(?i)\b(\w.{0,120}?)(?:\W{1,4}\1\b)+"),
    regex.compile(r"(?i)(\w{1,12}?)(?:\W?\1){2,}"),
)
_WORD = regex.compile(r"\w+")
_LONGEST_USUAL_WORD = 14  # letters


def without_loops(translation: str, source: str) -> str:
    """Shorten each run that is at least two repeats longer than the source's longest."""

    def cut(run: regex.Match[str]) -> str:
        allowed = max((_count(each) for p in _ANY_REPEAT for each in p.finditer(source)), default=1)
        if _count(run) < allowed + 2:
            return run[0]
        repeats = regex.finditer(regex.escape(run[1]), run[0], regex.IGNORECASE)
        return run[0][: [each.end() for each in repeats][allowed - 1]]

    for pattern in _worth_searching(translation):
        translation = pattern.sub(cut, translation)
    return translation


def _worth_searching(translation: str) -> list[regex.Pattern[str]]:
    """The patterns are slow, and a look at the words rules them out for most translations."""
    words = _WORD.findall(translation.lower())
    patterns = []
    if len(words) - len(set(words)) >= 2:
        patterns.append(_REPEATED_WORDS)
    longest = max(map(len, words), default=0)
    if longest > _LONGEST_USUAL_WORD or not translation.isascii():
        patterns += _REPEATS_IN_A_WORD
    return patterns


def _count(run: regex.Match[str]) -> int:
    return len(regex.findall(regex.escape(run[1]), run[0], regex.IGNORECASE))
