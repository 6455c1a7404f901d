"""Whether a translation has its source's numbers, in any format or in words."""

import unicodedata
from collections import Counter
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING

import regex

from scrimp.text.documents._patterns import DIGITS, SIGN
from scrimp.text.tabular._languages import short_code

if TYPE_CHECKING:
    from unicode_rbnf import RbnfEngine

_NUMBER = regex.compile(DIGITS)
_SPACED = regex.compile(r"(?<=\d) (?=\d{3}(?!\d))|(?<=\d) ?h ?(?=\d\d(?!\d))")  # 1 000, and 5 h 30
_THOUSANDS = regex.compile(r"\D(?=\d{3}(?!\d))")
_SIGNED = regex.compile(
    rf"(?:(?P<sign>{SIGN})\p{{Sc}}?|\p{{Sc}}(?P<sign>[-\u2212]))(?=\d)", regex.V1
)
_LONGEST_SPELLED = 7  # digits


def keeps_numbers(source: str, translation: str, languages: tuple[str, str]) -> bool:
    """Return whether each number of `source` is there, exactly as often and with its sign."""
    if _signs(source) != _signs(translation):
        return False
    wanted, found = _compared(source, translation)
    if any(found[number] > count for number, count in wanted.items()):
        return False
    source_language, target_language = languages
    for number, missing in (wanted - found).items():
        if number == "1":  # "One" is also an article in many languages, so it would prove nothing.
            return False
        spelled = _in_words(number, translation, target_language)
        spelled_already = _in_words(number, source, source_language)
        if spelled - spelled_already < missing:
            return False
    return True


def adds_a_number(source: str, translation: str, language: str) -> bool:
    """Return whether `translation` has a number that `source` has in neither digits nor words."""
    if not _NUMBER.search(translation):
        return False
    given, found = _compared(source, translation)
    added = found.keys() - given.keys()
    return any(not _in_words(number, source, language) for number in added)


def _compared(source: str, translation: str) -> tuple[Counter[str], Counter[str]]:
    """Count both texts' numbers. A space inside a number is taken as makes them agree best."""
    wanted = _numbers(source)
    found = _numbers(translation)
    if wanted <= found:
        return wanted, found
    joined = _numbers(_SPACED.sub(".", translation))
    if (joined & wanted).total() > (found & wanted).total():
        found = joined
    joined = _numbers(_SPACED.sub(".", source))
    if joined <= found:
        wanted = joined
    return wanted, found


def _signs(text: str) -> list[bool]:
    """Return, for each number that has a sign, whether that is a plus."""
    return sorted(found["sign"] == "+" for found in _SIGNED.finditer(text))


def _numbers(text: str) -> Counter[str]:
    """Count the numbers, in ASCII digits, with one mark for any separator of decimals."""
    plain = (_THOUSANDS.sub("", number) for number in _NUMBER.findall(text))
    return Counter("".join(str(unicodedata.decimal(c, ".")) for c in number) for number in plain)


def _in_words(number: str, text: str, language: str) -> int:
    if not number.isdecimal() or len(number) > _LONGEST_SPELLED or number.startswith("0"):
        return 0
    forms = _spellings(int(number), language)
    if not forms:
        return 0
    return len(regex.findall(r"(?i)(?<![\w-])\L<forms>(?![\w-])", text, forms=forms))


@lru_cache(4)
def _spelling_rules(code: str) -> "RbnfEngine":
    from unicode_rbnf import RbnfEngine

    return RbnfEngine.for_language(code)


@lru_cache(256)
def _spellings(number: int, language: str) -> list[str]:
    from unicode_rbnf import FormatPurpose

    forms = set[str]()
    for purpose in FormatPurpose.CARDINAL, FormatPurpose.ORDINAL:
        with suppress(Exception):  # it has no rules for this language, or this kind of number
            engine = _spelling_rules(short_code(language))
            forms.update(engine.format_number(number, purpose).text_by_ruleset.values())
    return sorted(forms)
