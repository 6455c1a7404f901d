"""XLIFF 1.2 and 2. Elements are added to the file's own tree, and none of its text changes."""

import io
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any
from xml.parsers import expat

from scrimp.errors import InputError
from scrimp.text._reading import printable
from scrimp.text._sources import Direction, Reading
from scrimp.text._whole_files import parsed_xliff, whole_bytes
from scrimp.text.documents.formats._catalogue import (
    Catalogue,
    Finding,
    Translation,
    read_earlier,
)
from scrimp.text.documents.formats._document import Message
from scrimp.text.documents.formats._locales import UNDETERMINED, require_languages, tag_of
from scrimp.text.documents.formats._xliff_inline import Tagged
from scrimp.text.documents.formats._xliff_merging import merge_xliff
from scrimp.text.tabular._catalogues import (
    is_translatable,
    is_translated,
    local_name,
    xliff_languages,
)

BROKEN_TAGS = "the translation broke its inline elements, so its source was copied"

_SPACE = "{http://www.w3.org/XML/1998/namespace}space"
_AUTHOR = "scrimp"


class Xliff(Catalogue):
    """Each segment with no target gets one, in a state that asks for a review, and any notes."""

    part_marks = b"<"
    part_bytes = 700

    def __init__(
        self, path: Path, reading: Reading, direction: Direction, earlier: Path | None = None
    ) -> None:
        root = parsed_xliff(path)
        _require_languages(path, root, direction)
        old = read_earlier(earlier, lambda name: _of_the_same_version(name, root))
        if earlier and old is not None:
            _require_languages(earlier, old, direction)
            self.holds_earlier = merge_xliff(old, root)
            root = old
            path = earlier
        self._root = root
        self._has_crlf = b"\r\n" in whole_bytes(path)
        self._language = tag_of(direction[1])
        self._sources = list(_untranslated(root))
        self._notes: dict[Any, Any] = {}  # by unit, as one may have very many segments to search
        self.messages = [Message(each.sourceline or 1, Tagged(each).text) for each in self._sources]

    def finished(self, translations: Sequence[Translation]) -> tuple[bytes, Iterable[Finding]]:
        named = {}
        for source, translation in zip(self._sources, translations, strict=True):
            target = _target_for(source)
            tagged = Tagged(source)
            if not tagged.fits(translation.text):
                translation = Translation(tagged.text, [*translation.reasons, BROKEN_TAGS])
            tagged.fill(target, translation.text)
            self._mark(target, translation.reasons)
            if translation.reasons:
                named[target] = translation.reasons
        self._state_language()
        data = _serialised(self._root.getroottree())
        if self._has_crlf:
            data = data.replace(b"\n", b"\r\n")
        return data, self._findings(data, named)

    def _mark(self, target: Any, reasons: Sequence[str]) -> None:
        owner = target.getparent()
        if local_name(owner) == "segment":
            owner.set("state", "translated")
            owner.set("subState", "scrimp:needs-review")
            for reason in reasons:
                self._notes_of(owner.getparent()).append(_note(target, "category", reason))
            return
        target.set("state", "needs-review-translation")
        target.set("state-qualifier", "mt-suggestion")
        last = [target, *owner.findall("{*}note")][-1]
        for reason in reversed(reasons):
            _add_after(last, _note(target, "from", reason))

    def _notes_of(self, unit: Any) -> Any:
        """Return the `<notes>` of a unit of version 2, which come before its data and segments."""
        if unit not in self._notes:
            notes = unit.find("{*}notes")
            if notes is None:
                notes = _element_like(unit, "notes")
                notes.tail = unit.text
                first = unit.iterchildren("{*}originalData", "{*}segment", "{*}ignorable")
                next(first).addprevious(notes)
            self._notes[unit] = notes
        return self._notes[unit]

    def _state_language(self) -> None:
        if _is_version_2(self._root):  # it requires one
            _set_if_open(self._root, "trgLang", self._language or UNDETERMINED)
        elif self._language:
            for file in self._root.iter("{*}file"):
                _set_if_open(file, "target-language", self._language)

    def _findings(self, data: bytes, named: dict[Any, Sequence[str]]) -> Iterator[Finding]:
        if not named:
            return
        for target, line in zip(self._root.iter("{*}target"), _target_lines(data), strict=True):
            for reason in named.get(target, ()):
                unit = next(target.iterancestors("{*}trans-unit", "{*}unit"), target)
                yield Finding(line, reason, unit.get("id"))


def _require_languages(path: Path, root: Any, direction: Direction) -> None:
    for stated in xliff_languages(root):
        require_languages(path, stated, direction)


def _serialised(tree: Any) -> bytes:
    standalone = tree.docinfo.standalone or None  # lxml cannot tell "no" from none
    file = io.BytesIO()
    tree.write(file, encoding="UTF-8", xml_declaration=True, standalone=standalone)
    return file.getvalue() + b"\n"


def _is_version_2(root: Any) -> bool:
    return bool(root.get("version", "1").startswith("2"))


def _of_the_same_version(path: Path, root: Any) -> Any:
    found = parsed_xliff(path)
    if found.tag != root.tag or _is_version_2(found) != _is_version_2(root):
        raise InputError(f"{path} is another version of XLIFF than the input.")
    return found


def _untranslated(root: Any) -> Iterator[Any]:
    """Yield the source of each segment that needs a translation."""
    for unit in root.iter("{*}trans-unit", "{*}segment"):
        source = unit.find("{*}seg-source")
        if source is None:
            source = unit.find("{*}source")
        if source is None or not is_translatable(unit) or is_translated(unit, source):
            continue
        if Tagged(source).text.strip():
            yield source


def _target_for(source: Any) -> Any:
    target = source.getparent().find("{*}target")
    if target is None:
        target = _element_like(source, "target")
        _add_after(source, target)
    if source.get(_SPACE):
        target.set(_SPACE, source.get(_SPACE))
    return target


def _note(near: Any, attribute: str, reason: str) -> Any:
    note = _element_like(near, "note")
    note.set(attribute, _AUTHOR)
    note.text = printable(reason)
    return note


def _element_like(element: Any, name: str) -> Any:
    """Make an element in the namespace of another."""
    return element.makeelement(element.tag.removesuffix(local_name(element)) + name)


def _add_after(element: Any, new: Any) -> None:
    """Add a next sibling, indented as the first child of their parent is."""
    tail = element.tail
    element.addnext(new)
    element.tail = element.getparent().text
    new.tail = tail


def _set_if_open(element: Any, name: str, language: str) -> None:
    if element.get(name, "") in ("", UNDETERMINED):
        element.set(name, language)


def _target_lines(data: bytes) -> list[int]:
    """Return the line of each `<target>`. lxml would hold a second tree, and miscounts far ones."""
    parser = expat.ParserCreate()
    lines = []

    def start(name: str, _attributes: object) -> None:
        if name.rpartition(":")[2] == "target":
            lines.append(parser.CurrentLineNumber)

    parser.StartElementHandler = start
    parser.Parse(data, True)
    return lines
