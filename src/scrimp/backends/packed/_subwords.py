"""A pretrained model's subwords through `tokenizers` or SentencePiece, as transformers has them.

The export checks each against transformers, and refuses a tokenizer that neither reproduces.
"""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import sentencepiece

from scrimp.backends.huggingface.families._family import PieceModels
from scrimp.backends.packed._folder import FAST_SUBWORDS, PIECE_IDS
from scrimp.text._tokenizer import WORD_START

Read = Callable[[str], bytes]  # returns a file by its name


class Subwords(Protocol):
    def split(self, lines: list[str], *, target: bool) -> list[list[int]]: ...

    def join(self, ids: Sequence[int]) -> str:
        """Return the text of these ids, without the special tokens."""

    def subword(self, index: int) -> str: ...


def load_subwords(settings: dict[str, Any] | None, read: Read) -> Subwords:
    """`settings` are the fields of `PieceModels`, for a tokenizer that has them."""
    if settings is None:
        return _FastSubwords(read(FAST_SUBWORDS))
    return _Pieces(PieceModels(**settings), read)


class _FastSubwords:
    def __init__(self, contents: bytes) -> None:
        import tokenizers

        self._tokenizer = tokenizers.Tokenizer.from_buffer(contents)
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._tokenizer.encode_special_tokens = True  # text that looks like one stays text

    def split(self, lines: list[str], *, target: bool) -> list[list[int]]:
        # A batch would start the library's own threads, which do not survive a fork.
        return [self._tokenizer.encode(line, add_special_tokens=False).ids for line in lines]

    def join(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=True))

    def subword(self, index: int) -> str:
        return str(self._tokenizer.id_to_token(index) or "")


class _Pieces:
    """SentencePiece splits the text, and a table of the model's own numbers the pieces."""

    def __init__(self, models: PieceModels, read: Read) -> None:
        self._models = models
        self._processors = {
            name: sentencepiece.SentencePieceProcessor(model_proto=read(name))
            for name in {models.source, models.target, models.decoding}
        }
        stored = json.loads(read(PIECE_IDS))
        self._source_ids: dict[str, int] = stored["source"]
        self._target_ids: dict[str, int] = stored["target"] or self._source_ids
        self._pieces: dict[int, str] = {index: piece for piece, index in self._target_ids.items()}
        self._unknown: str = stored["unknown"]
        self._silent = set(stored["silent"])
        self._words: dict[str, int] = stored["words"]  # which were added, and are never split
        longest_first = sorted(self._words, key=len, reverse=True)
        self._word_pattern = re.compile(f"({'|'.join(map(re.escape, longest_first))})")

    def split(self, lines: list[str], *, target: bool) -> list[list[int]]:
        return [self._ids(line, target=target) for line in lines]

    def join(self, ids: Sequence[int]) -> str:
        pieces = [self.subword(index) for index in ids if index not in self._silent]
        text: str = self._processors[self._models.decoding].decode_pieces(pieces)
        if self._models.unmarks_foreign_pieces:
            text = text.replace(WORD_START, " ")
        return text.strip()

    def subword(self, index: int) -> str:
        return self._pieces.get(index, self._unknown)

    def _ids(self, line: str, *, target: bool) -> list[int]:
        table = self._target_ids if target else self._source_ids
        unknown = table[self._unknown]
        found = []
        for part in self._word_pattern.split(line) if self._words else [line]:
            if part in self._words:
                found.append(self._words[part])
            else:
                found += (table.get(piece, unknown) for piece in self._split(part, target=target))
        return found

    def _split(self, text: str, *, target: bool) -> list[str]:
        models = self._models
        processor = self._processors[models.target if target else models.source]
        code = re.match(models.leading_code, text) if models.leading_code else None
        if code:
            return [code[0], *processor.encode(text[code.end() :], out_type=str)]
        return list(processor.encode(text, out_type=str))
