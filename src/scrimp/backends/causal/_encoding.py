"""Turning text into ids so that a user's spelling of a special token stays text.

transformers' `sanitize_control_tokens` gives ids alone, and an answer has to be found in the text.
"""

import re
from collections.abc import Iterable
from typing import Any

from scrimp.text._tokenizer import stretches

# Unicode reserves its noncharacters for a program's own use. This one breaks up a spelling.
MARK = "\ufdd0"
_OWN_MARK = "\ufdd1"  # follows a MARK that was in the user's text
_MARKS = re.compile(f"{MARK}({_OWN_MARK}?)")
_ROUGHLY = 1.1  # counting by stretches adds a few tokens at each cut
_LONG_TEXT = 2**15  # characters. A tokenizer takes over 100 bytes for each.


class TooLong(Exception):
    def __init__(self, tokens: int) -> None:
        self.tokens = tokens


class Encoder:
    """Encodes text in which the template's special tokens are real, and `escaped` ones are not."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder.values()
        spellings = {token.content for token in added if token.special}
        spellings |= set(tokenizer.all_special_tokens)
        any_of = any_spelling(spelling for spelling in spellings if len(spelling) > 1)
        self._special = re.compile(f"({any_of})")
        self._first_character = re.compile(f"(?={any_of})(.)", re.DOTALL)

    def escaped(self, value: Any) -> Any:
        """Return a user's text, or any JSON value, with each special token's spelling broken up."""
        if isinstance(value, str):
            text = value.replace(MARK, MARK + _OWN_MARK)
            return self._first_character.sub(rf"\1{MARK}", text)
        if isinstance(value, list):
            return [self.escaped(item) for item in value]
        if isinstance(value, dict):
            return {self.escaped(key): self.escaped(item) for key, item in value.items()}
        return value

    def encode(self, text: str, limit: int | None = None) -> list[int]:
        """Return the ids. Raise `TooLong` for a long text that is far past `limit`."""
        if limit is not None and len(text) > _LONG_TEXT:
            count = self.count(text)
            if count > _ROUGHLY * limit:
                raise TooLong(count)
        if MARK not in text:
            return self._plain(text)
        ids: list[int] = []
        waiting = ""  # the tokenizer has to see special tokens beside their neighbours
        for part in self._special.split(text):
            if MARK in part:
                is_first = not ids and not waiting
                ids += self._plain(waiting)
                ids += self._as_text(unescaped(part), is_first=is_first)
                waiting = ""
            else:
                waiting += part
        return ids + self._plain(waiting)

    def count(self, text: str) -> int:
        """Return about the number of ids, and rather more, in little memory."""
        return sum(len(self.encode(part)) + 1 for part in stretches(text))

    def continuation(self, before: str, before_ids: list[int], text: str, limit: int) -> list[int]:
        """Return the ids that a model would write for `text`, after those of `before`."""
        whole = self.encode(before + text, limit)
        if whole[: len(before_ids)] == before_ids:
            return whole[len(before_ids) :]
        # A token would span the border. In use, the prompt's own ids come first.
        for anchor in "\n", ".", "0":
            start = self._plain(anchor)
            whole = self.encode(anchor + text)
            if whole[: len(start)] == start:
                return whole[len(start) :]
        return self.encode(text)

    def _as_text(self, text: str, *, is_first: bool) -> list[int]:
        """SentencePiece puts a space before a text's first word, which this one may not be."""
        ids = self._plain(text, split_special_tokens=True)
        if is_first or self._tokenizer.decode(self._plain("a") + ids) == "a" + text:
            return ids
        start = self._plain("\n")
        whole = self._plain("\n" + text, split_special_tokens=True)
        return whole[len(start) :] if whole[: len(start)] == start else ids

    def _plain(self, text: str, *, split_special_tokens: bool = False) -> list[int]:
        if not text:
            return []
        ids: list[int] = self._tokenizer.encode(
            text, add_special_tokens=False, split_special_tokens=split_special_tokens, verbose=False
        )
        return ids


def unescaped(text: str) -> str:
    return _MARKS.sub(lambda found: MARK if found[1] else "", text)


def any_spelling(spellings: Iterable[str]) -> str:
    """Return a pattern for the longest of them that matches."""
    longest_first = sorted(spellings, key=lambda spelling: (-len(spelling), spelling))
    return "|".join(map(re.escape, longest_first)) or "(?!)"
