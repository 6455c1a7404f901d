"""JSON message files, as i18next, Chrome and Flutter have them. Only string values change."""

import json
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from scrimp.errors import InputError
from scrimp.text._encoding import suffix_of, uncompressed_name
from scrimp.text._sources import Direction, Reading
from scrimp.text.documents.formats._catalogue import Catalogue, Finding, Translation, read_earlier
from scrimp.text.documents.formats._document import (
    Change,
    LineCounter,
    Message,
    encoded_like,
    ends_after,
    spliced,
)
from scrimp.text.documents.formats._json_merging import MergedJson
from scrimp.text.documents.formats._json_tree import JsonTree, Node
from scrimp.text.documents.formats._locales import UNDETERMINED, require_languages, tag_of

NO_LOCALE = "the model does not tell its language, so set the locale"

_LOCALE = "@@locale"
_MESSAGE_KEYS = {"message", "defaultMessage"}
_ABOUT_KEYS = {"description", "placeholders", "id", "meaning"}
_SURROGATE = re.compile("[\ud800-\udfff]")
_LANGUAGE_AS_NAME = re.compile(r"([a-z]{2}(?:[-_][A-Z][A-Za-z]{1,3}){0,2})\.json")
_LONGEST_ID = 1000


class JsonMessages(Catalogue):
    part_marks = b",[{"
    part_bytes = 400

    def __init__(
        self, path: Path, reading: Reading, direction: Direction, earlier: Path | None = None
    ) -> None:
        tree = _read(path, reading.encoding)
        require_languages(path, (_locale(tree), ""), direction)
        self._is_arb = suffix_of(path) == ".arb"
        self._language = tag_of(direction[1])
        self._keeps_locale = False
        added = [range(len(tree.text))]
        old = read_earlier(earlier, lambda name: _read(name, reading.encoding))
        if old:
            require_languages(old.path, ("", _locale(old) or _named(old.path)), direction)
            merged = MergedJson(old, tree)
            tree = merged.tree
            added = merged.added
            self.holds_earlier = merged.holds_all
            self._keeps_locale = _locale(old) not in ("", UNDETERMINED)
        self._tree = tree
        self._nodes = [
            node
            for node in _message_nodes(tree.root)
            if _is_in(added, node.start) and _is_text(tree.string(node))
        ]
        line = LineCounter(tree.text)
        self.messages = [Message(line(node.start), tree.string(node)) for node in self._nodes]

    def finished(self, translations: Sequence[Translation]) -> tuple[bytes, Iterable[Finding]]:
        changes = [
            (node.start, node.end, json.dumps(translation.text, ensure_ascii=False))
            for node, translation in zip(self._nodes, translations, strict=True)
        ]
        changes = sorted(changes + self._locale_changes())
        text = spliced(self._tree.text, changes)
        return encoded_like(text, self._tree.path), self._findings(text, changes, translations)

    def _findings(
        self, text: str, changes: list[Change], translations: Sequence[Translation]
    ) -> Iterator[Finding]:
        named = {
            node.start: (node, translation.reasons)
            for node, translation in zip(self._nodes, translations, strict=True)
            if translation.reasons
        }
        locale = self._tree.root.child(_LOCALE)
        if locale and not self._keeps_locale and not self._language:
            named[locale.start] = locale, [NO_LOCALE]
        line = LineCounter(text)
        for (start, _, _), end in zip(changes, ends_after(changes), strict=True):
            if start in named:
                node, reasons = named[start]
                yield from (Finding(line(end), reason, _id(node)) for reason in reasons)

    def _locale_changes(self) -> list[Change]:
        root = self._tree.root
        stated = root.child(_LOCALE)
        value = json.dumps((self._language or UNDETERMINED).replace("-", "_"))
        if stated and not self._keeps_locale:
            return [(stated.start, stated.end, value)]
        if not stated and self._is_arb and self._language and root.children:
            at = root.children[0].key_start
            return [(at, at, f'"{_LOCALE}": {value}{self._tree.separator(root)}')]
        return []


def _read(path: Path, encoding: str) -> JsonTree:
    tree = JsonTree.read(path, encoding)
    if tree.root.kind != "object":
        raise InputError(f"{path} is not one JSON object. Put its messages in one.")
    return tree


def _locale(tree: JsonTree) -> str:
    return tree.string(tree.root.child(_LOCALE))


def _named(path: Path) -> str:
    """Return the language of a file such as `de.json`, which has no other place to state it."""
    found = _LANGUAGE_AS_NAME.fullmatch(uncompressed_name(path).name)
    return found[1] if found else ""


def _message_nodes(node: Node) -> Iterator[Node]:
    """Yield the strings that are messages, in the file's order."""
    if node.kind == "string":
        yield node
    keys = {child.key for child in node.children} if node.kind == "object" else set()
    is_described = bool(keys & _MESSAGE_KEYS) and keys <= _MESSAGE_KEYS | _ABOUT_KEYS
    for child in node.children:
        key = str(child.key)
        is_about = key.startswith("@") or key == "$schema" or (is_described and key in _ABOUT_KEYS)
        if not is_about:
            yield from _message_nodes(child)


def _is_in(ranges: list[range], offset: int) -> bool:
    index = bisect_right(ranges, offset, key=lambda each: each.start)
    return index > 0 and offset in ranges[index - 1]


def _is_text(text: str) -> bool:
    return bool(text.strip()) and not _SURROGATE.search(text)


def _id(node: Node) -> str:
    """Return the keys that lead to a value, as in `menu.open`."""
    keys = []
    while node.parent:
        keys.append(str(node.key)[-_LONGEST_ID:])
        node = node.parent
    return ".".join(reversed(keys))[-_LONGEST_ID:]
