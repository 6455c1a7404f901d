"""Which source each form of a PO message is translated from, and what is wrong with the result."""

import re
from collections import Counter
from collections.abc import Iterator

from scrimp.text._plural_rules import ENGLISH, PluralRule
from scrimp.text._po_file import Entry
from scrimp.text.documents._protected import protected
from scrimp.text.documents.formats._format_flags import formats_of, passes

NO_RULE = "the language's plural rule is not known, so state Plural-Forms and check the forms"
SAME_FORMS = "several plural forms got the same text, so inflect each for its numbers"
NOT_ONLY_ONE = "the plural form for 1 also serves other numbers, so check that it suits them all"
ESCAPE = "a line break, tab or other escape differs from the source's"
FORMAT = "the translation fails its {}-format flag, so correct its placeholders"

_ESCAPED = re.compile(r"[\0-\x1f\x7f\\]")
_FEW = 5  # msgfmt requires every argument in a form that serves more numbers


class Forms:
    """The forms of messages under one file's plural rule, which may be unknown."""

    def __init__(self, rule: PluralRule | None) -> None:
        self._is_known = rule is not None
        self._rule = rule or ENGLISH
        self._one = self._rule.forms[1]
        self._served = Counter(self._rule.forms)  # how many numbers take each form

    def sources(self, entry: Entry) -> dict[int, str]:
        """Return the text to translate for each form that is blank or missing."""
        singular = entry.source.text
        if entry.plural is None:
            return {} if entry.has_translation else {0: singular}
        forms = [form.text for form in entry.forms]
        if all(forms):
            return {}
        count = self._rule.count
        if entry.has_translation or not self._is_known:
            count = max(count, len(forms))
        sources = dict.fromkeys(range(count), entry.plural)
        is_rare = self._served[self._one] < _FEW
        if len(self._served) > 1 and (is_rare or _has_the_same_placeholders(entry)):
            sources[self._one] = singular
        return {n: text for n, text in sources.items() if n >= len(forms) or not forms[n]}

    def faults(self, entry: Entry, translations: dict[int, str]) -> Iterator[str]:
        """Yield the reasons to check a message whose `sources` got these translations."""
        sources = self.sources(entry)
        for form, text in translations.items():
            if _escapes(text) != _escapes(sources[form]) or _ends(text) != _ends(entry.source.text):
                yield ESCAPE
            # A program gives every form the arguments of the plural.
            may_omit = entry.plural is not None and form == self._one and self._served[form] < _FEW
            for kind in formats_of(entry.flags):
                is_like_source = passes(kind, sources[form], text)
                is_usable = passes(kind, entry.plural or sources[form], text, may_omit=may_omit)
                if not is_like_source or not is_usable:
                    yield FORMAT.format(kind)
        if entry.plural is not None:
            yield from self._plural_faults(entry, set(translations))

    def _plural_faults(self, entry: Entry, written: set[int]) -> Iterator[str]:
        if not self._is_known:
            yield NO_RULE
        plurals = self._served.keys() - {self._one}
        if len(plurals) > 1 and plurals & written:
            yield SAME_FORMS
        is_shared = bool(plurals) and self._served[self._one] > 1
        if is_shared and self._one in written and not _has_the_same_placeholders(entry):
            yield NOT_ONLY_ONE


def _has_the_same_placeholders(entry: Entry) -> bool:
    """A singular such as "One file" lacks its plural's number, and is right only for 1."""
    singular, plural = (
        sorted(span.text for span in protected(text) if span.is_markup)
        for text in (entry.source.text, entry.plural or "")
    )
    return singular == plural


def _escapes(text: str) -> Counter[str]:
    return Counter(_ESCAPED.findall(text))


def _ends(text: str) -> tuple[bool, bool]:
    return text.startswith("\n"), text.endswith("\n")
