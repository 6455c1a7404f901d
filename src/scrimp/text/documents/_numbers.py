"""Whether a translation has its source's numbers, in any format or in words."""

import unicodedata
from collections import Counter
from contextlib import suppress
from functools import lru_cache

import regex

from scrimp.text.documents._protected import DIGITS
from scrimp.text.tabular._languages import CODES

_NUMBER = regex.compile(DIGITS)
_SPACED = regex.compile(r"(?<=\d) (?=\d{3}(?!\d))|(?<=\d) ?h ?(?=\d\d(?!\d))")  # 1 000, and 5 h 30
_THOUSANDS = regex.compile(r"\D(?=\d{3}(?!\d))")
_LONGEST_SPELLED = 7  # digits


def keeps_numbers(source: str, translation: str, languages: tuple[str, str]) -> bool:
    """Return whether each number of `source` is there, exactly as often."""
    wanted = _numbers(source)
    if (found := _numbers(translation)) & wanted != wanted:
        found = max(
            found, _numbers(_SPACED.sub(".", translation)), key=lambda each: (each & wanted).total()
        )
        if (joined := _numbers(_SPACED.sub(".", source))) <= found:
            wanted = joined
    if any(found[number] > count for number, count in wanted.items()):
        return False
    # "One" is also an article in many languages, so finding it would prove nothing.
    return all(
        number != "1"
        and _in_words(number, translation, languages[1]) - _in_words(number, source, languages[0])
        >= count
        for number, count in (wanted - found).items()
    )


def _numbers(text: str) -> Counter[str]:
    """Count the numbers, in ASCII digits, with one mark for any separator of decimals."""
    plain = (_THOUSANDS.sub("", number) for number in _NUMBER.findall(text))
    return Counter("".join(str(unicodedata.decimal(c, ".")) for c in number) for number in plain)


def _in_words(number: str, text: str, language: str) -> int:
    if not number.isdecimal() or len(number) > _LONGEST_SPELLED or number.startswith("0"):
        return 0
    forms = _spellings(int(number), language)
    return (
        len(regex.findall(r"(?i)(?<![\w-])\L<forms>(?![\w-])", text, forms=forms)) if forms else 0
    )


@lru_cache(256)
def _spellings(number: int, language: str) -> list[str]:
    from unicode_rbnf import FormatPurpose, RbnfEngine

    code, forms = language.lower().replace("_", "-").partition("-")[0], set[str]()
    for purpose in FormatPurpose.CARDINAL, FormatPurpose.ORDINAL:
        with suppress(Exception):  # it has no rules for this language, or this kind of number
            engine = RbnfEngine.for_language(CODES.get(code, code))
            forms.update(engine.format_number(number, purpose).text_by_ruleset.values())
    return sorted(forms)
