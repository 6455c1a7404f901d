"""JSON message files, as i18next, Chrome and Flutter have them. Only string values change."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from scrimp.text._reading import fault
from scrimp.text._sources import Direction, Reading
from scrimp.text._whole_files import whole_text
from scrimp.text.documents.formats._document import LineCounter, Message, encoded_like, spliced

_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"')
_MESSAGE_KEYS = {"message", "defaultMessage"}
_ABOUT_KEYS = {"description", "placeholders", "id", "meaning"}
_SURROGATE = re.compile("[\ud800-\udfff]")


class JsonMessages:
    def __init__(self, path: Path, reading: Reading, direction: Direction) -> None:
        self._path, self._text = path, whole_text(path, reading.encoding)
        try:
            strings = list(
                _strings(json.loads(self._text, object_pairs_hook=tuple, parse_int=float))
            )
        except json.JSONDecodeError as error:
            raise fault(
                path, error.lineno, f"this is not JSON ({error.msg}). Correct it."
            ) from None
        except RecursionError:
            raise fault(path, 1, "it is nested too deeply. Flatten it.") from None
        found = zip(_STRING.finditer(self._text), strings, strict=True)
        wanted = [
            (place, text) for place, text in found if text.strip() and not _SURROGATE.search(text)
        ]
        self._ranges, line = [place.span() for place, _ in wanted], LineCounter(self._text)
        self.messages = [Message(line(place.start()), text) for place, text in wanted]

    def written(self, translations: list[str]) -> bytes:
        texts = (json.dumps(text, ensure_ascii=False) for text in translations)
        changes = [(a, b, text) for (a, b), text in zip(self._ranges, texts, strict=True)]
        return encoded_like(spliced(self._text, changes), self._path)


def _strings(value: Any, is_text: bool = True) -> Iterator[str]:
    """Yield every string in the file's order, keys too. One that is not a message comes as ""."""
    if isinstance(value, str):
        yield value if is_text else ""
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item, is_text)
    elif isinstance(value, tuple):
        keys = {key for key, _ in value}
        is_described = bool(keys & _MESSAGE_KEYS) and keys <= _MESSAGE_KEYS | _ABOUT_KEYS
        for key, item in value:
            is_about = (
                key.startswith("@") or key == "$schema" or (is_described and key in _ABOUT_KEYS)
            )
            yield ""
            yield from _strings(item, is_text and not is_about)
