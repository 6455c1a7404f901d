"""Sentences packed by time step, so that a batch shrinks as they end and padding costs nothing."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from scrimp.memory._arena import Arena
from scrimp.memory._devices import upload
from scrimp.ops._dropout import KeyedDropout
from scrimp.ops.recurrent._sweep import step_rows
from scrimp.text._tokenizer import Ids


class TimeMajor:
    """A row order: all first tokens, longest sentence first, then all second tokens, and so on."""

    def __init__(self, sentences: list[Ids], arena: Arena) -> None:
        self._arena = arena
        self.lengths = np.array([len(sentence) for sentence in sentences])
        self.order = np.argsort(-self.lengths, kind="stable")
        filled = np.arange(self.lengths.max())[:, None] < self.lengths[self.order]
        self._position, place = np.nonzero(filled)
        self._sentence = self.order[place]
        self.steps = step_rows(filled.sum(1).tolist())
        self.rows = len(place)
        self._token = (np.cumsum(self.lengths) - self.lengths)[self._sentence] + self._position
        self._dropout: KeyedDropout | None = None
        self._keys: list[Any] = []  # each row's dropout key, if there is dropout

    def column(self, tokens: Ids) -> NDArray[np.int64]:
        """Reorder the sentences' concatenated token ids into one id per row."""
        return np.asarray(tokens[self._token], np.int64)

    def padded_rows(self, order: NDArray[np.intp], width: int) -> NDArray[np.int64]:
        """Return the row of each position of the sentences in `order`, or −1 past their ends."""
        rows = np.full((len(self.lengths), width), -1, np.int64)
        rows[self._sentence, self._position] = np.arange(self.rows)
        return rows[order]

    def use_dropout(self, dropout: KeyedDropout | None, numbers: NDArray[np.int64]) -> None:
        """Derive each row's dropout key from the sentence `numbers`, if there is dropout."""
        if dropout is not None:
            self._dropout = dropout
            self._keys = [dropout.host_keys(numbers[self._sentence], self._position, 0)]

    def drop_(self, x: Tensor, site: int) -> Tensor:
        """Apply the site's dropout mask in place. On a gradient, this is the backward pass."""
        if self._dropout is None:
            return x
        return self._dropout.drop_(x, self._keys[0], site, self._arena)

    def upload(self, *arrays: NDArray[Any]) -> list[Tensor]:
        """Move `arrays` and the dropout keys to the device, in one copy. Call this once."""
        tensors = upload([*arrays, *self._keys], self._arena.device)
        self._keys = tensors[len(arrays) :]
        return tensors[: len(arrays)]
