"""The input noise that a denoising model learns to undo (Lample et al., 2018)."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from scrimp.data._corpus import Batch
from scrimp.text._tokenizer import Ids
from scrimp.utils._keys import Stream, keyed_uniform


@dataclass(frozen=True)
class Noise:
    """Noise that shuffles, drops and blanks whole words, in that order."""

    shuffle: float  # the largest random offset added to a word's position before sorting
    dropout: float
    blank: float
    blank_id: int
    word_starts: NDArray[np.bool_]  # whether each subword id begins a word

    def applied(self, batch: Batch, key: tuple[int, ...]) -> Batch:
        """Return `batch` with noisy sources.

        A sentence's noise depends only on `key` and the sentence's number, not on its batch.
        """
        ids = np.concatenate([source[:-1] for source in batch.sources])
        lengths = np.array([len(source) - 1 for source in batch.sources])
        firsts = np.cumsum(lengths) - lengths
        starts = self.word_starts[ids]
        starts[firsts] = True
        sentence = np.repeat(np.arange(len(lengths)), lengths)
        word = np.cumsum(starts)
        word -= word[firsts][sentence]

        def draws(stream: Stream) -> NDArray[np.float64]:
            """Return a uniform number for each subword, the same for all subwords of a word."""
            return keyed_uniform(*key, stream, batch.numbers[sentence], word)

        order = np.lexsort((word + self.shuffle * draws(Stream.WORD_SHUFFLE), sentence))
        draw = draws(Stream.WORD_DROP)
        # The word with a sentence's highest draw always stays, so that no source is empty.
        threshold = np.minimum(self.dropout, np.maximum.reduceat(draw, firsts))
        kept = draw >= threshold[sentence]
        ids = np.where(draws(Stream.WORD_BLANK) < self.blank, np.int32(self.blank_id), ids)
        bounds = np.add.reduceat(kept, firsts, dtype=np.int64).cumsum()
        parts = np.split(ids[order[kept[order]]], bounds[:-1])
        end_token = batch.sources[0][-1]
        sources: list[Ids] = [np.append(part, end_token) for part in parts]
        return Batch(batch.numbers, sources, batch.targets)
