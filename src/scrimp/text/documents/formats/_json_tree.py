"""A JSON text as a tree in which each value knows its place."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from scrimp.text._reading import fault
from scrimp.text._whole_files import whole_text
from scrimp.text.tabular._rows import DEEPEST

_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"|[\[\]{}]|[^\s,:\[\]{}"]+')
_TOO_DEEP = f"it is nested over {DEEPEST} deep. Flatten it."
_LONGEST_INDENT = 8 * DEEPEST  # each new member repeats it, so a longer one could swell the file

Kind = Literal["object", "list", "string", "other"]
_KINDS: dict[str, Kind] = {"{": "object", "[": "list", '"': "string"}


@dataclass(slots=True, eq=False)
class Node:
    kind: Kind
    start: int
    end: int
    key: str | int  # in its parent
    key_start: int  # its own start, if it is in a list
    parent: "Node | None"
    children: "Sequence[Node]"

    def child(self, key: str) -> "Node | None":
        return next((each for each in reversed(self.children) if each.key == key), None)


class JsonTree:
    """The tree of `text`, which is valid JSON. `path` names it in errors."""

    def __init__(self, path: Path, text: str) -> None:
        self.path = path
        self.text = text
        self.root = self._parsed()

    @classmethod
    def read(cls, path: Path, encoding: str) -> "JsonTree":
        text = whole_text(path, encoding)
        try:
            json.loads(text, parse_int=float)
        except json.JSONDecodeError as error:
            way_out = f"Correct it and remove any comments, or give text:{path} for plain lines."
            raise fault(path, error.lineno, f"this is not JSON ({error.msg}). {way_out}") from None
        except RecursionError:
            raise fault(path, 1, _TOO_DEEP) from None
        return cls(path, text)

    def raw(self, node: Node) -> str:
        return self.text[node.start : node.end]

    def string(self, node: Node | None) -> str:
        """Return the text of a string, or "" for anything else."""
        if node is None or node.kind != "string":
            return ""
        return str(json.loads(self.raw(node)))

    def separator(self, parent: Node) -> str:
        """Return what stands between the members of an object that has some."""
        if not parent.children:
            return ","
        space = self.text[parent.start + 1 : parent.children[0].key_start]
        if len(space) >= _LONGEST_INDENT:
            space = " "
        return f",{space}"

    def _parsed(self) -> Node:
        opened: list[Node] = []
        key = None
        for token in _TOKEN.finditer(self.text):
            parent = opened[-1] if opened else None
            if token[0] in ("]", "}"):
                node = opened.pop()
                node.end = token.end()
            elif parent and parent.kind == "object" and key is None:
                key = token
            else:
                node = _node(token, key, parent)
                key = None
                if node.kind in ("object", "list"):
                    opened.append(node)
                if len(opened) > DEEPEST:
                    raise fault(self.path, 1 + self.text.count("\n", 0, node.start), _TOO_DEEP)
        return node


def _node(token: re.Match[str], key: re.Match[str] | None, parent: Node | None) -> Node:
    """Make the node of a value that starts with `token`, and add it to its parent."""
    start, end = token.span()
    node = Node(_KINDS.get(token[0][0], "other"), start, end, 0, start, parent, ())
    if parent is None:
        return node
    siblings = parent.children if isinstance(parent.children, list) else []
    if key:
        node.key = json.loads(key[0])
        node.key_start = key.start()
    else:
        node.key = len(siblings)
    siblings.append(node)
    parent.children = siblings
    return node
