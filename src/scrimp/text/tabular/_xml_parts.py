"""Reading an XML part of a workbook an element at a time, with each element's place in bytes."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from xml.parsers import expat

from scrimp.text._encoding import BLOCK
from scrimp.text._reading import LONGEST_LINE
from scrimp.text.tabular._rows import DEEPEST

_MOST_INSIDE = 2**17  # a full row has 16,384 cells, of a few elements each
_LONGEST_RUN = 4 * LONGEST_LINE  # bytes from one tag to the next


@dataclass(slots=True)
class Element:
    name: str
    prefix: str  # of its namespace, with the colon
    attributes: dict[str, str]
    start: int
    end: int = 0
    text: str = ""
    children: list["Element"] = field(default_factory=list)

    def named(self, name: str) -> list["Element"]:
        return [child for child in self.children if child.name == name]


def elements(data: bytes, parent: str, name: str) -> Iterator[Element]:
    """Yield each element `name` that is a child of a `parent`. Nothing else is kept."""
    reader = _Reader(data, parent, name)
    for start in range(0, len(data), BLOCK):
        yield from reader.read(start, start + BLOCK)


def first_element(data: bytes, parent: str, name: str) -> Element | None:
    if not may_have(data, name):
        return None
    return next(elements(data, parent, name), None)


def may_have(data: bytes, name: str) -> bool:
    """Return False if a search of the bytes, which is much faster than a parse, rules it out."""
    return is_utf16(data) or any(f"{mark}{name}".encode() in data for mark in "<:")


def is_utf16(data: bytes) -> bool:
    return b"\0" in data[:4]


class _Reader:
    """Unlike lxml, expat tells where each tag is, so a writer can leave all other bytes alone."""

    def __init__(self, data: bytes, parent: str, name: str) -> None:
        self._data = data
        self._wanted = [parent, name]
        self._names: list[str] = []  # of the elements that are open
        self._kept: list[Element] = []  # those of them that are wanted, or inside one
        self._done: list[Element] = []
        self._inside = 0
        self._last_tag = 0
        self._parser = expat.ParserCreate()
        self._parser.buffer_text = True
        self._parser.StartElementHandler = self._start
        self._parser.EndElementHandler = self._end
        self._parser.CharacterDataHandler = self._text
        self._parser.StartDoctypeDeclHandler = _refuse_doctype

    def read(self, start: int, end: int) -> list[Element]:
        if start - self._last_tag > _LONGEST_RUN:
            raise ValueError(f"a text has over {LONGEST_LINE:,} characters")
        self._done = []
        self._parser.Parse(self._data[start:end], end >= len(self._data))
        return self._done

    def _start(self, tag: str, attributes: dict[str, str]) -> None:
        self._last_tag = self._parser.CurrentByteIndex
        prefix, colon, name = tag.rpartition(":")
        self._names.append(name)
        if len(self._names) > DEEPEST:
            raise ValueError(f"it is nested over {DEEPEST} deep")
        if not self._kept and self._names[-2:] != self._wanted:
            return
        element = Element(name, prefix + colon, attributes, self._last_tag)
        if self._kept:
            self._kept[-1].children.append(element)
            self._inside += 1
        if self._inside > _MOST_INSIDE:
            raise ValueError(f"a {self._wanted[1]} has over {_MOST_INSIDE:,} elements")
        self._kept.append(element)

    def _text(self, text: str) -> None:
        if self._kept and not self._kept[-1].children:
            self._kept[-1].text += text

    def _end(self, _tag: str) -> None:
        self._last_tag = self._parser.CurrentByteIndex
        self._names.pop()
        if not self._kept:
            return
        element = self._kept.pop()
        element.end = self._end_of(element)
        if not self._kept:
            self._done.append(element)
            self._inside = 0

    def _end_of(self, element: Element) -> int:
        """Expat stands before a closing tag, but after a tag that closes itself."""
        at = self._last_tag
        if not element.children and not element.text and self._data.endswith(b"/>", 0, at):
            return at
        return self._data.find(b">", at) + 1


def _refuse_doctype(*_: object) -> None:
    raise ValueError("it has a DOCTYPE, and no entity is expanded")
