"""The rules by which a run reads its text.

A resume must see the very text that the run began with, so a run keeps its release's rules. Readers
ask for one rule by name, and only this file knows the versions.
"""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class TextRules:
    """Each field is true for a new run. docs/run-folder.md describes the earlier versions."""

    version: int

    reads_catalogues: bool = True  # or else PO, XLIFF and subtitles are plain lines
    reads_arrays: bool = True  # or else a JSON array of arrays is JSON Lines
    judges_headers: bool = True  # or else only languages and roles make a header
    joins_instructions: bool = True
    keeps_inline_codes: bool = True
    lowers_language_codes: bool = True
    spells_with_bytes: bool = True  # in a learned vocabulary, which also keeps no-break spaces

    follows_plural_rules: bool = True
    skips_untranslated_copies: bool = True
    reads_every_sheet: bool = True
    matches_inline_codes: bool = True
    separates_by_source: bool = True  # validation's sources stay out of training


RULES = TextRules(version=3)
_SECOND = replace(
    RULES,
    version=2,
    follows_plural_rules=False,
    skips_untranslated_copies=False,
    reads_every_sheet=False,
    matches_inline_codes=False,
    separates_by_source=False,
)
_FIRST = replace(
    _SECOND,
    version=1,
    reads_catalogues=False,
    reads_arrays=False,
    judges_headers=False,
    joins_instructions=False,
    keeps_inline_codes=False,
    lowers_language_codes=False,
    spells_with_bytes=False,
)
RULES_BY_VERSION = {rules.version: rules for rules in (_FIRST, _SECOND, RULES)}
