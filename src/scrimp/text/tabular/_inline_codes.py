"""What an inline code of TMX or XLIFF becomes in training text."""

import re
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

_USUAL = re.compile(r"(?:%\S{1,80}|\$?\{+[^{}\\]{0,80}\}+|</?\w[^<>]{0,200}>|&#?\w{1,32};)+")
_NUMBER = re.compile("[0-9]{1,6}")

_Identity = int | tuple[object, ...]  # a number is the code's own x


class Code(NamedTuple):
    """An inline code of TMX."""

    name: str
    native: str
    x: str | None  # the same code has the same one in each language
    i: str | None  # joins an <ept> to its <bpt>, inside one segment


def as_placeholder(native: str, number: int) -> str:
    """Return the original file's own placeholder or tag if it is a usual one, or else `{N}`."""
    native = native.strip()
    return native if _USUAL.fullmatch(native) else f"{{{number}}}"


def numbered(segments: list[list[str | Code]]) -> list[str]:
    """Return the text of each segment of a unit, in which the same code has the same number."""
    identities = [list(_identities(segment)) for segment in segments]
    numbers: dict[_Identity, int] = {
        each: each for own in identities for each in own if isinstance(each, int)
    }
    unused = (number for number in count(1) if number not in numbers)
    texts = []
    for segment, own in zip(segments, identities, strict=True):
        for identity in own:
            if identity not in numbers:
                numbers[identity] = next(unused)
        texts.append(_text(segment, (numbers[identity] for identity in own)))
    return texts


def _text(segment: list[str | Code], numbers: Iterator[int]) -> str:
    parts = []
    for part in segment:
        if isinstance(part, Code):
            parts.append(as_placeholder(part.native, next(numbers)))
        else:
            parts.append(part)
    return "".join(parts)


def _identities(segment: list[str | Code]) -> Iterator[_Identity]:
    """Yield what each code has in common with its counterpart in another language."""
    opened: dict[str | None, _Identity] = {}
    positions = count()
    for code in (part for part in segment if isinstance(part, Code)):
        identity: _Identity
        if code.name == "ept" and code.i in opened:
            identity = "end of", opened.pop(code.i)
        elif not code.x:
            identity = "position", next(positions)
        elif _NUMBER.fullmatch(code.x):
            identity = int(code.x)
        else:
            identity = "x", code.x
        if code.name == "bpt":
            opened[code.i] = identity
        yield identity
