"""Adding the messages of one JSON file to another, whose own text stays."""

import re

from scrimp.text.documents.formats._document import Change, ends_after, spliced
from scrimp.text.documents.formats._json_tree import JsonTree, Node


class MergedJson:
    """`earlier` with what it lacks of `new`.

    Attributes:
        tree: The result.
        added: The ranges of its text that came from `new`, in order.
        holds_all: Whether all that `earlier` had is still there.
    """

    def __init__(self, earlier: JsonTree, new: JsonTree) -> None:
        self._earlier = earlier
        self._new = new
        self._ending = "\r\n" if "\r\n" in earlier.text else "\n"
        self._changes: list[Change] = []
        self.holds_all = True
        self._merge(earlier.root, new.root)
        changes = sorted(self._changes, key=lambda change: change[0])
        self.tree = JsonTree(earlier.path, spliced(earlier.text, changes))
        self.added = [
            range(end - len(text), end)
            for (_, _, text), end in zip(changes, ends_after(changes), strict=True)
        ]

    def _merge(self, own: Node, theirs: Node) -> None:
        if theirs.kind == "other" or _is_blank(self._new, theirs):
            return
        if _is_blank(self._earlier, own):
            self._replace(own, theirs)
        elif own.kind != theirs.kind or _is_shorter_list(own, theirs):
            self._replace(own, theirs)
            self.holds_all = False
        elif own.kind == "object":
            self._merge_members(own, theirs)
        elif len(own.children) == len(theirs.children):
            for pair in zip(own.children, theirs.children, strict=True):
                self._merge(*pair)

    def _merge_members(self, own: Node, theirs: Node) -> None:
        """Put each missing member after the one that it follows in the new file."""
        known = {each.key: each for each in own.children}
        separator = self._earlier.separator(own)
        last = None
        for key, member in {each.key: each for each in theirs.children}.items():
            if key in known:
                last = known[key]
                self._merge(last, member)
            elif _is_about_what_is_there(str(key), known):
                continue
            elif last:
                self._add(last.end, separator + self._copied(member.key_start, member.end))
            else:
                first = own.children[0].key_start
                self._add(first, self._copied(member.key_start, member.end) + separator)

    def _add(self, at: int, text: str) -> None:
        self._changes.append((at, at, text))

    def _replace(self, own: Node, theirs: Node) -> None:
        self._changes.append((own.start, own.end, self._copied(theirs.start, theirs.end)))

    def _copied(self, start: int, end: int) -> str:
        return re.sub(r"\r?\n", self._ending, self._new.text[start:end])


def _is_blank(tree: JsonTree, node: Node) -> bool:
    if node.kind in ("object", "list"):
        return not node.children
    return tree.raw(node) in ('""', "null")


def _is_shorter_list(own: Node, theirs: Node) -> bool:
    """Nothing tells which items such a list lacks."""
    return own.kind == "list" and len(own.children) < len(theirs.children)


def _is_about_what_is_there(key: str, known: dict[str | int, Node]) -> bool:
    """ARB describes the file under `@@name`, and a message under `@name`."""
    return key.startswith("@@") or (key.startswith("@") and key[1:] in known)
