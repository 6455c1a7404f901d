"""The tokens that a pretrained model wants around its text. This imports no transformers."""

import copy
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Self

import numpy as np
from numpy.typing import NDArray

from scrimp.backends.huggingface._files import Files
from scrimp.backends.huggingface.families._registry import family_of
from scrimp.backends.huggingface.tokenizing._languages import code_for, spelled_as
from scrimp.errors import InputError
from scrimp.models.transformer._compiled_search import Framing
from scrimp.planner._planner import Limits
from scrimp.text._sources import UNNAMED, Direction
from scrimp.text._tokenizer import ENCODE_CHARS, WORD_STARTS, Ids, in_parts, stretches

ANY_LENGTH = 2**30  # the positions of a model that has no table of them


@dataclass(frozen=True, kw_only=True)
class Conventions:
    """What a model's files say about its tokens. A packed export stores these fields."""

    family: str
    source_rows: int  # of the encoder's embedding
    target_rows: int
    positions: int
    end: int
    pad: int
    unknown: int
    unlearned: list[int]  # those that spell a character which has no subword
    before: list[int]  # a sentence that has no language code
    after: list[int]
    codes: dict[str, int]  # the id of each language's token
    source_ends_with_code: bool
    target_ends_with_code: bool
    starts_from_code: bool  # whether the decoder's start token is the target's code
    start: int
    forced: int | None
    banned: list[int]


class CodedTokenizer(ABC):
    """A pretrained model's `Tokenizer`, but for its subwords. Errors call the model `name`."""

    def __init__(self, conventions: Conventions, name: str, prefix: str | None) -> None:
        self.conventions = conventions
        self.name = name
        self.prefix = prefix or ""
        self.family = family_of({"model_type": conventions.family}, name)
        self.end = conventions.end
        self.pad = conventions.pad
        self.unknown = conventions.unknown
        self.blank = conventions.unknown
        self.codes = conventions.codes
        self.trained_codes: dict[str, str] = {}  # by the name that training gave the language
        self._unlearned = set(conventions.unlearned)

        # `side` changes these in a copy.
        self._is_target = False
        self._glued = ""  # the end of the prefix, which is encoded together with the text
        self._before = conventions.before
        self._after = conventions.after

    @abstractmethod
    def files(self) -> Files: ...

    @abstractmethod
    def split(self, lines: list[str], *, target: bool) -> list[list[int]]:
        """Return the ids of each line's subwords, with nothing around them."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...

    @abstractmethod
    def subword(self, index: int) -> str: ...

    def __len__(self) -> int:
        return self.conventions.source_rows

    def code(self, language: str) -> str:
        """Return the model's own token for a language."""
        if language in UNNAMED:
            raise InputError(
                f"{self.name} knows several languages, so it must be told which these are. Name "
                "the files like en:FILE fr:FILE, or translate with --from and --to."
            )
        same_names = spelled_as(language, self.trained_codes)
        if same_names and not spelled_as(language, self.codes):
            return self.trained_codes[same_names[0]]
        return code_for(language, self.codes)

    @property
    def tags_sources(self) -> bool:
        """Whether a source has its own language's code."""
        return bool(self.codes) and self.family.has_source_codes

    @property
    def tags_targets(self) -> bool:
        """Whether the model needs the target's code, and the prefix does not give it."""
        return bool(self.codes) and not self.family.has_target_code(self.prefix)

    def side(self, language: str, *, target: bool) -> Self:
        side = copy.copy(self)
        side._is_target = target
        if self.tags_sources:
            code = self.codes[self.code(language)]
            conventions = self.conventions
            if conventions.target_ends_with_code if target else conventions.source_ends_with_code:
                side._before = []
                side._after = [self.end, code]
            else:
                side._before = [code]
                side._after = [self.end]
        if self.prefix and not target:
            # The prefix's last word, or its last space, may share a subword with the text.
            head, side._glued = re.findall(r"(?s)(.*?)(\s?\S*)$", self.prefix)[0]
            side._before = side._before + side._encoded([head])[0]
        return side

    def tagged(self, sources: Sequence[Ids], direction: Direction) -> list[Ids]:
        """Return the sources as the model takes them, after their `source_tag`."""
        tag = np.array(self.source_tag(direction), np.int32)
        return [np.concatenate([tag, source]) for source in sources]

    def source_tag(self, direction: Direction) -> list[int]:
        """Return the token by which a source tells the target language, if it needs one."""
        if self.tags_targets and not self.tags_sources:
            return [self.codes[self.code(direction[1])]]
        return []

    def prompt(self, direction: Direction) -> list[int]:
        """Return the decoder's start token, and then any token that it is forced to write."""
        start = self.conventions.start
        forced = self.conventions.forced
        if self.tags_sources:
            forced = self.codes[self.code(direction[1])]
            if self.conventions.starts_from_code:
                return [forced]
        return [start] if forced is None else [start, forced]

    def framing(self, direction: Direction, beam: int) -> Framing:
        """Return how the compiled search starts and ends. Only a greedy one may write nothing."""
        return Framing(self.prompt(direction), self.end, may_be_empty=beam == 1)

    def encode_all(self, lines: Sequence[str], limit: int | None) -> list[list[int]]:
        if max(map(len, lines)) > ENCODE_CHARS:
            return [list(islice(self._ids(line), limit)) for line in lines]
        return [ids[:limit] for ids in self._encoded(list(map(self._with_glued, lines)))]

    def encode_parts(self, line: str, limit: int) -> Iterator[list[int]]:
        return in_parts(self._ids(line), limit, lambda ids: list(map(self.subword, ids)))

    def add_special_tokens(self, ids: Sequence[int]) -> list[int]:
        return [*self._before, *ids, *self._after]

    def lacks(self, ids: Sequence[int]) -> bool:
        return not self._unlearned.isdisjoint(ids)

    def banned_ids(self) -> list[int]:
        return list(self.conventions.banned)

    def word_starts(self) -> NDArray[np.bool_]:
        return np.array([self.subword(i).startswith(WORD_STARTS) for i in range(len(self))])

    def _with_glued(self, line: str) -> str:
        """An empty line stays empty, so that it is still told by its having no tokens."""
        return self._glued + line if line else line

    def _ids(self, line: str) -> Iterator[int]:
        texts = stretches(self._with_glued(line))
        return chain.from_iterable(self._encoded([text])[0] for text in texts)

    def _encoded(self, lines: list[str]) -> list[list[int]]:
        found = self.split(lines, target=self._is_target)
        conventions = self.conventions
        rows = conventions.target_rows if self._is_target else conventions.source_rows
        if max(chain.from_iterable(found), default=0) >= rows:
            raise InputError(
                f"The tokenizer of {self.name} has tokens that its model has no rows for. "
                "Restore the model's own files, or resize its embeddings."
            )
        return found


def special_tokens(prefix: str | None) -> int:
    """Return the most tokens that a sentence gains: a language, an end token and the prefix."""
    language_and_end = 2
    if not prefix:
        return language_and_end
    # At worst the prefix has a token for each byte, and one that marks the start of a word.
    return language_and_end + len(prefix.encode()) + 1


def limits_within(positions: int, max_len: int, prefix: str | None) -> Limits:
    """Return limits that leave the special tokens room among the model's positions."""
    most = positions - special_tokens(prefix)
    if most < 2:
        raise InputError(f"--prefix is too long for the model's {positions} positions.")
    usual = Limits.for_max_len(max_len)
    # A limit counts the end token, as `special_tokens` does too.
    trained = min(usual.trained, most + 1)
    searched = min(usual.searched, most + 1)
    generated = min(usual.generated, positions - 1)  # after a forced token
    return Limits(trained, trained, searched, searched, generated)
