"""The mark before the letter that is a menu item's key, as in `_Open` and `E&xit`."""

from collections.abc import Callable
from typing import NamedTuple

import regex

from scrimp.text.documents._patterns import UNSPACED
from scrimp.text.documents._protected import Patterns, masked, protected

_MARKED = regex.compile(r"(?<![\w&])(\p{L}{0,40})([_&])(\p{L}{1,40})(?![\w&;])")
_UNSPACED = regex.compile(UNSPACED)
_ENDING = regex.compile(r"[\s.:…\uff1a]*$")
_LONGEST = 200  # characters in a label


class Accelerator(NamedTuple):
    at: int  # in the line without its mark
    mark: str
    key: str


def without_accelerator(
    line: str, protect: Patterns, is_one_word: Callable[[str, str], bool]
) -> tuple[str, Accelerator | None]:
    """Take the mark out of a label. `is_one_word` tells `ta_b` from a name such as `user_id`."""
    if len(line) > _LONGEST:
        return line, None
    candidates = [found for found in _MARKED.finditer(line) if _is_a_key(found, is_one_word)]
    if len(candidates) != 1:
        return line, None
    at = candidates[0].start(2)
    if any(m.start() <= at < m.end() for pattern in protect for m in pattern.finditer(line)):
        return line, None
    plain = line[:at] + line[at + 1 :]
    if any(span.start <= at < span.end for span in protected(plain, protect)):
        return line, None
    return plain, Accelerator(at, line[at], plain[at])


def with_accelerator(translation: str, accelerator: Accelerator, protect: Patterns) -> str:
    """Mark the same letter if the translation has it, and best at the start of a word."""
    spans = protected(translation, protect)
    prose = masked(translation, [span._replace(kind="tag") for span in spans])
    key = regex.escape(accelerator.key)
    wanted = [rf"(?i)\b{key}", f"(?i){key}"]
    if not _UNSPACED.search(prose):  # nobody can type one of those with a single key
        wanted += ["[A-Za-z]", r"\p{L}"]
    for pattern in wanted:
        found = regex.search(pattern, prose)
        if found:
            return translation[: found.start()] + accelerator.mark + translation[found.start() :]
    suffix = f"({accelerator.mark}{accelerator.key.upper()})"
    return _ENDING.sub(lambda ending: suffix + ending[0], translation, count=1)


def _is_a_key(found: regex.Match[str], is_one_word: Callable[[str, str], bool]) -> bool:
    before, mark, after = found.groups()
    if not before:
        return True
    if not after.islower():  # as in R&D and MAX_SIZE
        return False
    return mark == "&" or before.istitle() or is_one_word(before, after)
