"""A packed export's tokenizer and languages."""

from collections.abc import Sequence
from typing import Any

from scrimp.backends.huggingface._directions import Directions
from scrimp.backends.huggingface._files import Files
from scrimp.backends.huggingface.tokenizing._coded import (
    CodedTokenizer,
    Conventions,
    limits_within,
    special_tokens,
)
from scrimp.backends.packed._subwords import Read, load_subwords
from scrimp.models.transformer._compiled_search import Framing
from scrimp.text._reading import clean
from scrimp.text._sources import Direction
from scrimp.text._tokenizer import Ids

# Some tokenizers tell transformers to take the space from before these, in this order.
_CLOSED_UP = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


class PackedTokenizer(CodedTokenizer):
    """`settings` are the manifest's for the text. A `prefix` takes the place of the one there."""

    def __init__(
        self, settings: dict[str, Any], read: Read, name: str, prefix: str | None = None
    ) -> None:
        if prefix is None:
            prefix = settings["prefix"]
        super().__init__(Conventions(**settings["conventions"]), name, prefix)
        self.trained_codes = settings["trained_codes"]
        self._closes_up = settings["closes_up"]
        self._subwords = load_subwords(settings["pieces"], read)

    def files(self) -> Files:
        return {}  # no run starts from it

    def split(self, lines: list[str], *, target: bool) -> list[list[int]]:
        return self._subwords.split(lines, target=target)

    def decode(self, ids: Sequence[int]) -> str:
        text = self._subwords.join(ids)
        if self._closes_up:
            for spaced in _CLOSED_UP:
                text = text.replace(spaced, spaced.strip())
        return clean(text)

    def subword(self, index: int) -> str:
        return self._subwords.subword(index)


class PretrainedText:
    """The `Text` of a model that came from Hugging Face."""

    def __init__(
        self, tokenizer: PackedTokenizer, directions: list[Direction], max_len: int
    ) -> None:
        self.tokenizer = tokenizer
        self.directions = directions
        self.limits = limits_within(tokenizer.conventions.positions, max_len, tokenizer.prefix)
        self.added_tokens = special_tokens(tokenizer.prefix)

    def direction(
        self, source: str | None, target: str | None, names: tuple[str, str]
    ) -> Direction:
        return Directions(self.directions, self.tokenizer).pick(source, target, names)

    def tagged(self, sources: Sequence[Ids], direction: Direction) -> Sequence[Ids]:
        return self.tokenizer.tagged(sources, direction)

    def framing(self, direction: Direction, beam: int) -> Framing:
        return self.tokenizer.framing(direction, beam)
