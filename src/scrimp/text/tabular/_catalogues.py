"""Reading the translated messages of PO and XLIFF files as pairs."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from scrimp.errors import InputError
from scrimp.text._whole_files import parsed_po, parsed_xliff
from scrimp.text.tabular._inline_codes import as_placeholder
from scrimp.text.tabular._labels import language_of
from scrimp.text.tabular._rows import Row, Sheet, sampled

_CODES = {"x", "bx", "ex", "ph", "bpt", "ept", "it", "sc", "ec"}
_UNREVIEWED = "new", "needs-", "scrimp:"


def read_po(path: Path, encoding: str) -> Sheet:
    """Read each message that is translated and not fuzzy. A plural gives two pairs."""
    _, entries = parsed_po(path, encoding)

    def pairs() -> Iterator[tuple[int, str, str]]:
        for entry in (each for each in entries if not each.obsolete and not each.fuzzy):
            forms, line = entry.msgstr_plural, max(1, entry.linenum or 1)
            if len(forms) != 1:
                yield line, entry.msgid, forms.get(0, entry.msgstr)
            if forms:
                yield line, entry.msgid_plural, forms.get(1, forms.get(0, ""))

    # By gettext's convention, messages are written in English.
    return _sheet(
        path,
        pairs(),
        entries.metadata.get("X-Source-Language", "en"),
        entries.metadata.get("Language", ""),
    )


def read_xliff(path: Path, encoding: str) -> Sheet:
    """Read each segment that is translated and does not wait for a review."""
    root = parsed_xliff(path)
    languages = xliff_languages(root)
    if len(languages) > 1:
        raise InputError(f"{path} holds files of several languages. Export each apart.")

    def pairs() -> Iterator[tuple[int, str, str]]:
        for unit in root.iter("{*}trans-unit", "{*}segment"):
            source, target = unit.find("{*}source"), unit.find("{*}target")
            if source is None or target is None:
                continue
            if not (target.get("state") or unit.get("subState", "")).startswith(_UNREVIEWED):
                numbers: dict[object, int] = {}
                yield unit.sourceline, _text(source, numbers), _text(target, numbers)

    return _sheet(path, pairs(), *next(iter(languages), ("", "")))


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
    return element.tag.rpartition("}")[2] if isinstance(element.tag, str) else ""


def _text(element: Any, numbers: dict[object, int]) -> str:
    parts = [element.text or ""]
    for child in element:
        if (name := local_name(child)) in _CODES:
            native = (
                "".join(child.itertext())
                or child.get("equiv-text")
                or child.get("equiv")
                or child.get("disp", "")
            )
            parts.append(
                as_placeholder(
                    native, numbers.setdefault((name, child.get("id")), len(numbers) + 1)
                )
            )
        elif name in ("g", "pc"):
            number = numbers.setdefault((name, child.get("id")), len(numbers) + 1)
            parts.append(f"<g{number}>{_text(child, numbers)}</g{number}>")
        elif name:
            parts.append(_text(child, numbers))
        parts.append(child.tail or "")
    return "".join(parts)


def _sheet(path: Path, pairs: Iterator[tuple[int, str, str]], source: str, target: str) -> Sheet:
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
    if not all(map(language_of, labels.values())) or source == target:
        labels = {
            side: name if language_of(name) and source != target else side
            for side, name in labels.items()
        }
    return Sheet(labels, sample, every)
