"""XLIFF 1.2 and 2. While a segment is translated, its inline elements stand as tags."""

import copy
import re
from pathlib import Path
from typing import Any

from scrimp.text._sources import UNNAMED, Direction, Reading
from scrimp.text._whole_files import parsed_xliff
from scrimp.text.documents.formats._document import Message
from scrimp.text.tabular._catalogues import local_name, xliff_languages
from scrimp.text.tabular._languages import CODES

_CONTAINERS = "g", "pc", "mrk"
_NOT_XML = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_SPACE = "{http://www.w3.org/XML/1998/namespace}space"


class Xliff:
    """Each segment with no target gets one, in a state that asks for a review."""

    def __init__(self, path: Path, reading: Reading, direction: Direction) -> None:
        self._root, self._target = parsed_xliff(path), direction[1]
        self.languages = xliff_languages(self._root)
        self._units: list[tuple[Any, str, list[Any]]] = []
        self.messages: list[Message] = []
        for unit in self._root.iter("{*}trans-unit", "{*}segment"):
            sources = [*unit.findall("{*}seg-source"), *unit.findall("{*}source")]
            if sources and _is_translatable(unit) and not _is_translated(unit, sources[0]):
                name, inline = "g", list[Any]()
                while re.search(rf"</?{name}\d", "".join(sources[0].itertext())):
                    name += "g"
                if (text := _flattened(sources[0], name, inline)).strip():
                    self._units.append((sources[0], name, inline))
                    self.messages.append(Message(sources[0].sourceline, text))

    def written(self, translations: list[str]) -> bytes:
        for (source, name, inline), text in zip(self._units, translations, strict=True):
            unit = source.getparent()
            if (target := unit.find("{*}target")) is None:
                source.addnext(
                    target := unit.makeelement(
                        source.tag.removesuffix(local_name(source)) + "target"
                    )
                )
                source.tail, target.tail = unit.text, source.tail or target.tail
            if source.get(_SPACE):
                target.set(_SPACE, source.get(_SPACE))
            _fill(target, _NOT_XML.sub("", text), name, inline)
            if local_name(unit) == "segment":
                unit.attrib.update({"state": "translated", "subState": "scrimp:needs-review"})
            else:
                target.attrib.update(
                    {"state": "needs-review-translation", "state-qualifier": "mt-suggestion"}
                )
        from lxml import etree

        self._state_language()
        tree = self._root.getroottree()
        return etree.tostring(tree, encoding="UTF-8", xml_declaration=True) + b"\n"

    def _state_language(self) -> None:
        code = self._target.lower().replace("_", "-").removesuffix("-xx")
        is_new = self._root.get("version", "1").startswith("2")
        owners, name = (
            ([self._root], "trgLang") if is_new else (self._root.iter("{*}file"), "target-language")
        )
        for owner in owners:
            if not owner.get(name) and (is_new or code not in UNNAMED):
                owner.set(
                    name,
                    "und"
                    if code in UNNAMED
                    else CODES.get(code.partition("-")[0], code)
                    if "_" in self._target
                    else code,
                )


def _is_translatable(element: Any) -> bool:
    said = (each.get("translate") for each in (element, *element.iterancestors()))
    return next(filter(None, said), "yes") != "no"


def _is_translated(unit: Any, source: Any) -> bool:
    """Some tools start a target as a copy of its source, and say so in its state."""
    if (target := unit.find("{*}target")) is None or not (
        text := "".join(target.itertext())
    ).strip():
        return False
    is_new = (target.get("state") or unit.get("state")) in ("new", "needs-translation", "initial")
    return not is_new or text != "".join(source.itertext())


def _flattened(element: Any, name: str, inline: list[Any]) -> str:
    parts = [element.text or ""]
    for child in element:
        inline.append(child)
        tag = f"{name}{len(inline)}"
        is_kept = (
            local_name(child) not in _CONTAINERS
            or child.get("translate") == "no"
            or child.get("mtype") == "protected"
        )
        parts += [
            f"<{tag}/>" if is_kept else f"<{tag}>{_flattened(child, name, inline)}</{tag}>",
            child.tail or "",
        ]
    return "".join(parts)


def _fill(target: Any, text: str, name: str, inline: list[Any]) -> None:
    del target[:]
    first, *rest = re.split(rf"<(/?){name}(\d+)(/?)>", text)
    target.text, opened = first, [target]
    for closes, number, is_alone, after in zip(*[iter(rest)] * 4, strict=True):
        if closes:
            opened.pop().tail = after
            continue
        opened[-1].append(child := copy.deepcopy(inline[int(number) - 1]))
        if is_alone:
            child.tail = after
        else:
            del child[:]
            child.text = after
            opened.append(child)
