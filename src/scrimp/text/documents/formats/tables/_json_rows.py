"""JSON Lines or a JSON array that comes back as it was, but for the strings that are filled in."""

import json
import re
from collections import Counter, deque
from collections.abc import Iterator

from scrimp.errors import InputError
from scrimp.text._reading import fault, shortened
from scrimp.text._whole_files import whole_text
from scrimp.text.documents.formats._document import Message, encoded_like, spliced
from scrimp.text.documents.formats.tables._json_places import (
    Member,
    NoPlace,
    Slot,
    Steps,
    leaves,
    members,
    slot_at,
)
from scrimp.text.documents.formats.tables._lines import line_ending
from scrimp.text.documents.formats.tables._room import Room
from scrimp.text.documents.formats.tables._target import Wanted, target_key
from scrimp.text.tabular._file import TabularFile
from scrimp.text.tabular._json_lines import cells_of
from scrimp.text.tabular._rows import JOIN, MOST_COLUMNS, cell_of

_LINE_BREAK = re.compile(r"[\r\n][ \t\r\n]*+")  # no string has one, as it would be escaped


class JsonTable:
    def __init__(self, file: TabularFile, wanted: Wanted, *, as_lines: bool) -> None:
        self._path = file.path
        self._text = whole_text(file.path, file.encoding)
        self._source = file.layout().keys[0]
        deque(file.rows(), maxlen=0)  # this refuses a malformed row, as it does in training
        self._is_array = file.is_json_array
        self._becomes_lines = as_lines and self._is_array
        self._slots: list[Slot] = []
        self.messages: list[Message] = []
        self._find_slots(self._target(file, wanted))

    def written(self, translations: list[str]) -> bytes:
        changes = [
            (slot.start, slot.end, slot.before + json.dumps(text, ensure_ascii=False) + slot.after)
            for slot, text in zip(self._slots, translations, strict=True)
        ]
        text = spliced(self._text, changes)
        if self._becomes_lines:
            rows = (text[row.start : row.end] for row in self._rows(text))
            text = "".join(_LINE_BREAK.sub("", row) + "\n" for row in rows)
        return encoded_like(text, self._path)

    def _rows(self, text: str) -> Iterator[Member]:
        start = text.index("[") + 1 if self._is_array else 0
        return members(text, start)

    def _target(self, file: TabularFile, wanted: Wanted) -> Steps:
        """Return the way to the target in a row. A column counts even if it is always null."""
        labels = {key: key for key in file.sheet().labels}
        ways: dict[str, Steps] = {}
        filled: Counter[str] = Counter()
        for row in self._rows(self._text):
            for key, steps in leaves(row.value):
                if key in labels or len(labels) < MOST_COLUMNS:
                    labels.setdefault(key, key)
                    ways.setdefault(key, steps)
            cells = cells_of(row.value)
            filled.update(key for key, text in cells.items() if key in labels and text.strip())
        target = target_key(str(self._path), labels, filled, self._source, wanted)
        if target:
            return ways[target]
        *parent, name = ways[self._source.partition(JOIN)[0]]
        if name == wanted.label:  # a model that keeps to one language
            return (*parent, "translation")
        if isinstance(name, str):
            return (*parent, wanted.label)
        beside = (steps[-1] for steps in ways.values() if list(steps[:-1]) == parent)
        return (*parent, 1 + max(number for number in beside if isinstance(number, int)))

    def _find_slots(self, target: Steps) -> None:
        key = ".".join(map(str, target))
        ending = line_ending(self._text)
        room = Room(self._path)
        at = 0
        line = 1
        added_lines = 0  # in an indented array, each new member has a line of its own
        for number, row in enumerate(self._rows(self._text), start=1):
            line += self._text.count(ending, at, row.start)
            at = row.start
            cells = cells_of(row.value)
            source = cell_of(cells, self._source)
            if not source.strip() or cells.get(key, "").strip():
                continue
            try:
                slot = slot_at(self._text, row, target)
            except NoPlace as error:
                raise self._no_place(line, key, *error.args) from None
            room.take(len(slot.before))
            self._slots.append(slot)
            added_lines += slot.before.count(ending)
            written_on = line + added_lines + self._text.count(ending, row.start, slot.start)
            if self._becomes_lines:
                written_on = number
            self.messages.append(Message(written_on, source))

    def _no_place(self, line: int, key: str, steps: Steps) -> InputError:
        holder = "this row"
        if steps:
            holder = repr(shortened(".".join(map(str, steps))))
        source = shortened(self._source.replace(JOIN, "+"))
        return fault(
            self._path,
            line,
            f"the translation belongs in {shortened(key)!r}, but {holder} has no place for text. "
            f"Make it like the other rows, or name a new column, as in --columns '{source},new'.",
        )
