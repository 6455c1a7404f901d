"""Reading the translated messages of PO and XLIFF files as pairs."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from scrimp.errors import InputError
from scrimp.text._plural_rules import ENGLISH, PluralRule, stated_rule
from scrimp.text._po_file import Entry, PoFile
from scrimp.text._rules import TextRules
from scrimp.text._whole_files import parsed_by_polib, parsed_xliff
from scrimp.text.tabular._inline_codes import as_placeholder
from scrimp.text.tabular._labels import language_of
from scrimp.text.tabular._rows import Row, Sheet, sampled

_CODES = {"x", "bx", "ex", "ph", "bpt", "ept", "it", "sc", "ec"}
_UNREVIEWED = "new", "needs-", "scrimp:"
_UNTRANSLATED = "new", "needs-translation", "initial"
_USUAL_SOURCE = "en"  # by gettext's convention
_SEVERAL = 5  # 2 has a dual or a form of its own in many languages

_Pairs = Iterator[tuple[int, str, str]]  # each with its line


def read_po(path: Path, encoding: str, rules: TextRules) -> Sheet:
    """Read each message that is translated and not fuzzy. A plural gives two pairs."""
    if not rules.follows_plural_rules:
        return _read_po_by_position(path, encoding)
    file = PoFile.read(path, encoding)
    source = file.stated("X-Source-Language") or _USUAL_SOURCE
    return _sheet(path, _po_pairs(file), source, file.stated("Language"))


def _po_pairs(file: PoFile) -> _Pairs:
    has_plurals = any(entry.plural is not None for entry in file.messages)
    rule = stated_rule(file) if has_plurals else None
    line = 1
    counted = 0
    for entry in file.messages:
        line += file.text.count("\n", counted, entry.source.start)
        counted = entry.source.start
        if "fuzzy" not in entry.flags:
            yield from ((line, *pair) for pair in _entry_pairs(entry, rule))


def _entry_pairs(entry: Entry, rule: PluralRule | None) -> Iterator[tuple[str, str]]:
    source = entry.source.text
    forms = [form.text for form in entry.forms]
    if entry.plural is None or len(forms) == 1:
        yield entry.plural or source, forms[0]
        return
    rule = rule or ENGLISH
    if len(forms) != rule.count:  # nothing tells which form is which
        return
    singular = forms[rule.forms[1]]
    # Russian's form for 1 also serves 21, so it has a placeholder where English may say "One".
    if all(singular.count(sign) == source.count(sign) for sign in "%{"):
        yield source, singular
    yield entry.plural, forms[rule.forms[_SEVERAL]]


def _read_po_by_position(path: Path, encoding: str) -> Sheet:
    """Read as text rules 2 do: the first form is the singular, and the second is the plural."""
    entries = parsed_by_polib(path, encoding)

    def pairs() -> _Pairs:
        for entry in (each for each in entries if not each.obsolete and not each.fuzzy):
            forms = entry.msgstr_plural
            line = max(1, entry.linenum or 1)
            if len(forms) != 1:
                yield line, entry.msgid, forms.get(0, entry.msgstr)
            if forms:
                yield line, entry.msgid_plural, forms.get(1, forms.get(0, ""))

    source = entries.metadata.get("X-Source-Language", _USUAL_SOURCE)
    return _sheet(path, pairs(), source, entries.metadata.get("Language", ""))


def read_xliff(path: Path, encoding: str, rules: TextRules) -> Sheet:
    """Read each segment that is translated and does not wait for a review."""
    root = parsed_xliff(path)
    languages = xliff_languages(root)
    if len(languages) > 1:
        raise InputError(f"{path} holds files of several languages. Export each apart.")

    def pairs() -> _Pairs:
        for unit in root.iter("{*}trans-unit", "{*}segment"):
            source = unit.find("{*}source")
            target = unit.find("{*}target")
            if source is None or target is None:
                continue
            if (target.get("state") or unit.get("subState", "")).startswith(_UNREVIEWED):
                continue
            is_pair = is_translatable(unit) and is_translated(unit, source)
            if is_pair or not rules.skips_untranslated_copies:
                numbers: dict[object, int] = {}
                yield unit.sourceline, _text(source, numbers), _text(target, numbers)

    return _sheet(path, pairs(), *next(iter(languages), ("", "")))


def is_translatable(element: Any) -> bool:
    said = (each.get("translate") for each in (element, *element.iterancestors()))
    return next(filter(None, said), "yes") != "no"


def is_translated(unit: Any, source: Any) -> bool:
    """Some tools start a target as a copy of its source, and say so in its state."""
    target = unit.find("{*}target")
    if target is None:
        return False
    text = "".join(target.itertext())
    is_new = (target.get("state") or unit.get("state")) in _UNTRANSLATED
    original = "".join(source.itertext())
    if not text.strip():  # a target may be only inline codes, if its source is
        return len(target) > 0 and not original.strip()
    return not is_new or text != original


def xliff_languages(root: Any) -> set[tuple[str, str]]:
    """Return the source and target language of each file. One that is not stated is blank."""
    return {
        (
            each.get("source-language") or root.get("srcLang", ""),
            each.get("target-language") or root.get("trgLang", ""),
        )
        for each in root.iter("{*}file")
    }


def local_name(element: Any) -> str:
    """Return an element's name without its namespace. A comment has none."""
    if not isinstance(element.tag, str):
        return ""
    return element.tag.rpartition("}")[2]


def _text(element: Any, numbers: dict[object, int]) -> str:
    parts = [element.text or ""]
    for child in element:
        name = local_name(child)
        if name in _CODES:
            parts.append(as_placeholder(_native(child), _number(child, numbers)))
        elif name in ("g", "pc"):
            number = _number(child, numbers)
            parts.append(f"<g{number}>{_text(child, numbers)}</g{number}>")
        elif name:
            parts.append(_text(child, numbers))
        parts.append(child.tail or "")
    return "".join(parts)


def _native(code: Any) -> str:
    """Return what an inline code was in the original file."""
    stated = (code.get(name) for name in ("equiv-text", "equiv", "disp"))
    return "".join(code.itertext()) or next(filter(None, stated), "")


def _number(code: Any, numbers: dict[object, int]) -> int:
    return numbers.setdefault((local_name(code), code.get("id")), len(numbers) + 1)


def _sheet(path: Path, pairs: _Pairs, source: str, target: str) -> Sheet:
    rows = (
        Row(line, len(a) + len(b), {"source": a, "target": b}) for line, a, b in pairs if a and b
    )
    sample, every = sampled(rows)
    if not sample:
        raise InputError(
            f"{path} has no finished translations. One such file holds both sides, so leave out "
            "the one for the source language."
        )
    labels = {"source": source, "target": target}
    for side, name in labels.items():
        if source == target or not language_of(name):  # only its role tells this side apart
            labels[side] = side
    return Sheet(labels, sample, every)
