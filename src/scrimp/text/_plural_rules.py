"""The rule by which a PO file picks a plural form for a number."""

import gettext
import re
from contextlib import suppress
from dataclasses import dataclass

from scrimp.text._po_file import PoFile
from scrimp.text._whole_files import library

_MOST_FORMS = 20
_NUMBERS = range(1001)  # those that msgfmt tries
_BLANK = re.compile(r"INTEGER|EXPRESSION|nplurals\s*=\s*;")
_STATED = re.compile(r"nplurals\s*=\s*(\d{1,9})\s*;\s*plural\s*=([^;]+)")


@dataclass(frozen=True)
class PluralRule:
    count: int
    expression: str
    forms: tuple[int, ...]  # for each number from 0

    @staticmethod
    def of(count: int, expression: str) -> "PluralRule":
        """Raise `ValueError` unless the expression gives each number one of `count` forms."""
        try:
            # This is how Python's own gettext reads a rule. It admits only short arithmetic on n.
            forms = tuple(map(gettext.c2py(expression), _NUMBERS))
        except (ArithmeticError, SyntaxError) as error:
            raise ValueError(expression) from error
        if not 0 <= min(forms) <= max(forms) < count <= _MOST_FORMS:
            raise ValueError(expression)
        return PluralRule(count, expression, forms)

    def __str__(self) -> str:
        return f"nplurals={self.count}; plural={self.expression};"


ENGLISH = PluralRule.of(2, "(n != 1)")  # also gettext's rule for a file that states none
_FRENCH = PluralRule.of(2, "(n > 1)")


def stated_rule(file: PoFile) -> PluralRule | None:
    """Return the rule in the header, or None if it has none or only a template's blanks."""
    stated = file.stated("Plural-Forms")
    if not file.header or not stated or _BLANK.search(stated):
        return None
    found = _STATED.search(stated)
    if found:
        with suppress(ValueError):
            return PluralRule.of(int(found[1]), found[2].strip())
    raise file.fault(
        file.header.source.start,
        f"Plural-Forms is not a rule of up to {_MOST_FORMS} forms, such as {ENGLISH} Correct it.",
    )


def usual_rule(language: str, file: PoFile) -> PluralRule | None:
    """Return the rule of a language such as `pt-PT` for `file`, or None if it is not known."""
    known = library("babel.messages.plurals", file.path).PLURALS
    found = known.get(language.replace("-", "_")) or known.get(language.partition("-")[0])
    if not found:
        return None
    rule = PluralRule.of(*found)
    # CLDR gives French and Spanish a third form for whole millions, which gettext leaves out.
    is_plural = tuple(min(form, 1) for form in rule.forms)
    if len(set(rule.forms)) == 2:
        return next((each for each in (ENGLISH, _FRENCH) if each.forms == is_plural), rule)
    return rule
