"""While an XLIFF segment is translated, its inline elements stand as numbered tags."""

import copy
import re
from typing import Any

from scrimp.text.tabular._catalogues import local_name

_CONTAINERS = "g", "pc", "mrk"
_NOT_XML = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


class Tagged:
    """The text of a `<source>`, such as `Old <g1>dog</g1> sees <g2/>`."""

    __slots__ = "_inline", "_name", "text"

    def __init__(self, source: Any) -> None:
        # The tags need a name that the text itself does not use.
        used = re.findall(r"</?(g++)\d", "".join(source.itertext()))
        self._name = max(used, key=len, default="") + "g"
        self._inline: list[Any] = []
        self.text = self._flattened(source)

    def fits(self, translation: str) -> bool:
        """Return whether a translation has each tag once, and closes them in the right order."""
        tags = self._split(translation)[1::2]
        if sorted(tags) != sorted(self._split(self.text)[1::2]):
            return False
        opened: list[str] = []
        for tag in tags:
            if tag.startswith("/"):
                if not opened or opened.pop() != tag[1:]:
                    return False
            elif not tag.endswith("/"):
                opened.append(tag)
        return True

    def fill(self, target: Any, translation: str) -> None:
        """Make `target` hold a translation that `fits`."""
        del target[:]
        parts = self._split(translation)
        target.text = parts[0]
        opened = [target]
        for tag, after in zip(parts[1::2], parts[2::2], strict=True):
            if tag.startswith("/"):
                opened.pop().tail = after
                continue
            original = self._inline[int(tag.strip("g/")) - 1]
            if tag.endswith("/"):
                child = copy.deepcopy(original)
                child.tail = after
                opened[-1].append(child)
            else:
                child = original.makeelement(original.tag, original.attrib, original.nsmap)
                child.text = after
                opened[-1].append(child)
                opened.append(child)

    def _split(self, text: str) -> list[str]:
        """Return texts and, between them, what is inside the angle brackets of each tag."""
        return re.split(rf"<(/?{self._name}\d+/?)>", _NOT_XML.sub("", text))

    def _flattened(self, element: Any) -> str:
        parts = [element.text or ""]
        for child in element:
            self._inline.append(child)
            tag = f"{self._name}{len(self._inline)}"
            if _has_text_to_translate(child):
                parts.append(f"<{tag}>{self._flattened(child)}</{tag}>")
            else:
                parts.append(f"<{tag}/>")
            parts.append(child.tail or "")
        return "".join(parts)


def _has_text_to_translate(inline: Any) -> bool:
    if local_name(inline) not in _CONTAINERS:
        return False
    return bool(inline.get("translate") != "no" and inline.get("mtype") != "protected")
