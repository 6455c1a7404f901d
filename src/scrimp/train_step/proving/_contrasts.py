"""Choosing rows that differ in every way in which a batch's rows do.

A loss that is normalised wrongly still splits exactly if all rows are alike: if they have the same
class, say, or as many labels. So a check holds only for the differences that its rows showed.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from scrimp.train_step._rows import RowBatch

Feature = tuple[int, str]  # a tensor's place in the batch, and what is measured in its rows
Contrast = tuple[int, str, float | None]  # a feature, and any class number

_LARGEST = 2**20  # elements in a tensor that is examined; larger ones are images or sound
_MOST_CLASSES = 16  # checked one by one for each tensor; more are lengths or ids


class Contrasts:
    """The differences between rows that have been checked, and those in a batch that have not."""

    def __init__(self) -> None:
        self._checked: set[Contrast] = set()
        self._open: dict[Contrast, tuple[int, int]] = {}  # each with two rows that show it
        self._features: dict[Feature, list[float]] = {}  # each with its value in every row
        self._rows = 0

    def __bool__(self) -> bool:
        """Return whether the last batch examined has a difference that has not been checked."""
        return bool(self._open)

    def examine(self, batch: RowBatch) -> None:
        """Find the differences between this batch's rows."""
        self._features = _features_of_batch(batch)
        self._rows = batch.count
        self._open = {}
        for feature, column in self._features.items():
            self._open_contrasts(feature, column)
        self._close_checked()

    def pick(self, most: int) -> list[int]:
        """Return up to `most` rows, starting with those that show unchecked differences."""
        wanted = [row for pair in self._open.values() for row in pair]
        spread = (row * self._rows // most for row in range(most))
        without_repeats = dict.fromkeys([*wanted, *spread, *range(self._rows)])
        return list(without_repeats)[:most]

    def mark(self, rows: list[int]) -> None:
        """Record that a check passed on `rows`."""
        for (place, name), column in self._features.items():
            values = {column[row] for row in rows}
            if len(values) < 2:
                continue
            self._checked.add((place, name, None))
            if name == "class":
                self._checked.update((place, name, value) for value in values)
        self._close_checked()

    def _open_contrasts(self, feature: Feature, column: list[float]) -> None:
        """Note the two rows that differ most in this feature, and a pair for each class."""
        place, name = feature
        least = column.index(min(column))
        most = column.index(max(column))
        if least == most:
            return
        self._open[place, name, None] = (least, most)
        if name != "class":
            return
        known = sum(contrast[:2] == feature for contrast in self._checked)
        classes = sorted(set(column))[: max(0, _MOST_CLASSES - known)]
        for value in classes:
            other = most if value == column[least] else least
            self._open[place, name, value] = (column.index(value), other)

    def _close_checked(self) -> None:
        self._open = {key: rows for key, rows in self._open.items() if key not in self._checked}


def _features_of_batch(batch: RowBatch) -> dict[Feature, list[float]]:
    columns = {}
    for place, leaf in enumerate(batch.leaves):
        if isinstance(leaf, Tensor) and leaf.dim() and len(leaf) == batch.count:
            for name, column in _features(leaf):
                columns[place, name] = column.float()
    features: dict[Feature, list[float]] = {}
    for device in {column.device for column in columns.values()}:  # one wait for a GPU
        keys = [key for key, column in columns.items() if column.device == device]
        values = torch.stack([columns[key] for key in keys]).tolist()
        features.update(zip(keys, values, strict=True))
    return features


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
    yield "left padding", _leading_run(rows)
    yield "right padding", _leading_run(rows.flip(1))


def _leading_run(rows: Tensor) -> Tensor:
    """Return how many equal values each row starts with."""
    return (rows == rows[:, :1]).cumprod(1, dtype=torch.uint8).sum(1)
