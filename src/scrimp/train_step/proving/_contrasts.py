"""Choosing rows that differ in every way in which a batch's rows do.

A loss that is normalised wrongly still splits exactly if all rows are alike: if they have the same
class, say, or as many labels. So a check holds only for the differences that its rows showed.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from scrimp.train_step._rows import RowBatch

Contrast = tuple[int, str, float | None]  # a tensor's place, a feature, and any class number

_LARGEST = 2**20  # elements in a tensor that is examined; larger ones are images or sound
_MOST_CLASSES = 16  # checked one by one for each tensor; more are lengths or ids


class Contrasts:
    """The differences between rows that have been checked, and those in a batch that have not."""

    def __init__(self) -> None:
        self._checked: set[Contrast] = set()
        self._open: dict[Contrast, tuple[int, int]] = {}  # each with two rows that show it
        self._features: dict[tuple[int, str], list[float]] = {}
        self._rows = 0

    def __bool__(self) -> bool:
        """Return whether the last batch examined has a difference that has not been checked."""
        return bool(self._open)

    def examine(self, batch: RowBatch) -> None:
        features = {
            (place, name): column.float()
            for place, leaf in enumerate(batch.leaves)
            if isinstance(leaf, Tensor) and leaf.dim() and len(leaf) == batch.count
            for name, column in _features(leaf)
        }
        self._features, self._rows, self._open = {}, batch.count, {}
        for device in {column.device for column in features.values()}:  # one wait for a GPU
            keys = [key for key, column in features.items() if column.device == device]
            columns = torch.stack([features[key] for key in keys]).tolist()
            self._features.update(zip(keys, columns, strict=True))
        for key, column in self._features.items():
            least, most = column.index(min(column)), column.index(max(column))
            if least == most:
                continue
            self._open[*key, None] = least, most
            if key[1] == "class":
                known = sum(contrast[:2] == key for contrast in self._checked)
                for value in sorted(set(column))[: max(0, _MOST_CLASSES - known)]:
                    other = most if value == column[least] else least
                    self._open[*key, value] = column.index(value), other
        self._open = {key: rows for key, rows in self._open.items() if key not in self._checked}

    def pick(self, most: int) -> list[int]:
        """Return up to `most` rows, starting with those that show unchecked differences."""
        wanted = [row for pair in self._open.values() for row in pair]
        spread = (row * self._rows // most for row in range(most))
        return list(dict.fromkeys([*wanted, *spread, *range(self._rows)]))[:most]

    def mark(self, rows: list[int]) -> None:
        """Record that a check passed on `rows`."""
        for key, column in self._features.items():
            if len(values := {column[row] for row in rows}) > 1:
                classes = values if key[1] == "class" else ()
                self._checked.update((*key, value) for value in (None, *classes))
        self._open = {key: rows for key, rows in self._open.items() if key not in self._checked}


def _features(leaf: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Yield numbers for each row that reflect its class, its padding and its ignored labels."""
    if leaf.is_complex() or not 0 < leaf.numel() <= _LARGEST:
        return
    rows = leaf.detach().reshape(len(leaf), -1)
    if rows.shape[1] == 1 and not leaf.is_floating_point():
        yield "class", rows[:, 0]
        return
    yield "zeros", (rows == 0).sum(1)
    yield "negative", (rows < 0).sum(1)
    # Only a run at either end is padding. A repeated word would cost a check and show nothing.
    for name, ordered in ("left padding", rows), ("right padding", rows.flip(1)):
        yield name, (ordered == ordered[:, :1]).cumprod(1, dtype=torch.uint8).sum(1)
