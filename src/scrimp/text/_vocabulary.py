"""Text to token ids and back, through a SentencePiece model."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np
import sentencepiece
from numpy.typing import NDArray

from scrimp.errors import InputError
from scrimp.memory._sizes import MIB
from scrimp.text._reading import NO_BREAK_SPACES, clean
from scrimp.text._tokenizer import ENCODE_CHARS, WORD_START, in_parts, stretches

_LARGEST_MODEL = 64 * MIB
# Starting a thread costs more than encoding a few lines.
_LINES_PER_THREAD = 8
_WORTH_THREADS = 2 * _LINES_PER_THREAD

# Thai, Lao, Burmese, Khmer, kana and Chinese characters, which have no spaces between words.
_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3000-\u30ff\u3400-\u9fff]")


class Vocabulary:
    """The `Tokenizer` of scrimp's own models: one SentencePiece model for all languages."""

    def __init__(self, model: bytes, kind: str, threads: int = 2) -> None:
        self._threads = threads
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        self._model = model
        self._whole_words = kind == "word"
        self.unknown: int = self._processor.unk_id()
        self.end: int = self._processor.eos_id()
        # No sentence has a begin token, so denoising can use that id to hide a subword.
        begin = self._processor.bos_id()
        self.blank: int = begin if begin >= 0 else self.unknown
        spelled = (self._processor[f"<0x{byte:02X}>"] for byte in range(256))
        self._rare = {self.unknown, *(token for token in spelled if self._processor.is_byte(token))}
        lacking = (s for s in NO_BREAK_SPACES if self._whole_words or self.find(s) is None)
        self._as_spaces = dict.fromkeys(map(ord, lacking), " ")

    @staticmethod
    def read_model(path: Path) -> bytes:
        """Read a SentencePiece model file, and check that it can be used."""
        try:
            with path.open("rb") as file:
                model = file.read(_LARGEST_MODEL + 1)
            usable = 0 < len(model) <= _LARGEST_MODEL and Vocabulary(model, "bpe").end >= 0
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
        except (RuntimeError, ValueError):
            usable = False
        if not usable:
            raise InputError(
                f"{path} is not a SentencePiece model with an end token. Give the .model file "
                "that SentencePiece or an earlier run wrote."
            )
        return model

    def __len__(self) -> int:
        return int(self._processor.get_piece_size())

    def side(self, language: str, *, target: bool) -> "Vocabulary":
        return self

    def files(self) -> dict[str, bytes]:
        return {"vocab.model": self._model}

    def subword(self, index: int) -> str:
        return str(self._processor.id_to_piece(index))

    def find(self, subword: str) -> int | None:
        index = int(self._processor.piece_to_id(subword))
        if index == self.unknown or self._processor.is_control(index):
            return None
        return index

    def word_starts(self) -> NDArray[np.bool_]:
        """Return whether each subword begins a word. In a script without spaces, all do."""
        subwords = map(self.subword, range(len(self)))
        starts = np.array([p[0] == WORD_START or bool(_UNSPACED.match(p)) for p in subwords])
        starts[self.unknown] = self._whole_words
        return starts

    def lacks(self, ids: Sequence[int]) -> bool:
        return not self._rare.isdisjoint(ids)

    def banned_ids(self) -> list[int]:
        """Return the ids of the unknown token and of every control token but the end token."""
        subwords = self._processor
        special = (i for i in range(len(self)) if subwords.is_control(i) or subwords.is_unknown(i))
        return [i for i in special if i != self.end]

    def encode(self, line: str, limit: int | None = None) -> list[int]:
        """Return the first `limit` ids of a cleaned line, without the end token."""
        return list(islice(self._ids(line), limit))

    def encode_all(self, lines: Sequence[str], limit: int | None) -> list[list[int]]:
        """Encode each line. SentencePiece is several times faster when given them all at once."""
        if self._whole_words or len(lines) < _WORTH_THREADS or max(map(len, lines)) > ENCODE_CHARS:
            return [self.encode(line, limit) for line in lines]
        texts = list(map(self._spaced, lines))
        threads = min(self._threads, len(lines) // _LINES_PER_THREAD)
        return [ids[:limit] for ids in self._processor.encode(texts, num_threads=threads)]

    def encode_parts(self, line: str, limit: int) -> Iterator[list[int]]:
        return in_parts(self._ids(line), limit, self._processor.id_to_piece)

    def add_special_tokens(self, ids: Sequence[int]) -> list[int]:
        return [*ids, self.end]

    def decode(self, ids: Sequence[int]) -> str:
        return clean(self._processor.decode(list(ids)))

    def _spaced(self, line: str) -> str:
        """Turn a no-break space that the vocabulary lacks into a plain one."""
        has_any = not line.isascii() and any(map(line.__contains__, NO_BREAK_SPACES))
        return line.translate(self._as_spaces) if has_any else line

    def _ids(self, line: str) -> Iterator[int]:
        for text in stretches(self._spaced(line)):
            if self._whole_words:  # SentencePiece would merge a run of unknown words into one
                yield from (self._processor[WORD_START + word] for word in text.split())
            else:
                yield from self._processor.encode(text)
