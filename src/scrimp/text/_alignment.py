"""Detecting where the two sides of a corpus become misaligned, from line lengths alone.

A translation is about as long as its source, so each source is compared with its own target and
with the targets a few lines away. For each offset, a running sum that never falls below zero
accumulates how much better that offset fits (Page's CUSUM). Once a sum is too high for chance, the
misalignment began where that sum last left zero. One more sum detects lengths that stop agreeing at
any offset.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_REACH = 16  # the largest offset that is tried, in lines, in each direction
_WINDOW = 512  # lines
_FEWEST = 8  # the fewest pairs that a window needs
# Length mismatch is scaled so that unrelated lines score 1. Translations score about a third.
_MOST_EVIDENCE = 1.5  # the most that one line can contribute
# Subtracted from each line's evidence: a large drift detects a shift, a small one finds its start.
_DRIFTS = np.array([0.3, 0.05])[:, None, None]
_DETECTING = 0
_LOCATING = 1
# Jumps in the length ratio, as a share of the mean jump over all offsets (the spread).
_AGREEING = 0.55  # lengths agree in a window whose mean is below this
_UNRELATED = 0.7  # a line above this is evidence that they have stopped agreeing
_LARGEST_JUMP = 2  # the most that one line counts for
_LEAST_SPREAD = 0.1  # below this, all offsets fit alike, so agreement tells nothing
_SORTED_SPREAD = 0.7  # of the last agreeing window's; text with less is taken as sorted by length


@dataclass(frozen=True)
class Misalignment:
    """The line at which the sides become misaligned, and by how many lines."""

    line: int
    offset: int | None  # from a source to its target, in lines, or None if none within _REACH fits


class MisalignmentFinder:
    """A streaming detector that keeps one window of lengths, whatever the size of the corpus."""

    def __init__(self) -> None:
        self._found: Misalignment | None = None
        self._pending = np.zeros((3, _REACH))  # line numbers, and the lengths of each side
        self._sums = np.zeros((len(_DRIFTS), 2 * _REACH + 1, 1))
        self._starts = np.zeros((2 * _REACH + 1, 1))
        self._seen = 0
        self._agreeing_spread = math.inf  # the spread in the last window whose lengths agreed

    def add(self, numbers: list[int], sources: list[str], targets: list[str]) -> None:
        if not self._found:
            lengths = (list(map(len, side)) for side in (sources, targets))
            self._pending = np.concatenate([self._pending, [numbers, *lengths]], axis=1)
            self._consume(_WINDOW)

    def finish(self) -> Misalignment | None:
        """Process the remaining lines, and return the first misalignment, if any."""
        self._pending = np.pad(self._pending, ((0, 0), (0, _REACH)))
        self._consume(_FEWEST)
        return self._found

    def _consume(self, fewest: int) -> None:
        """Process pending lines a window at a time, while at least `fewest` are ready."""
        while not self._found and self._pending.shape[1] >= fewest + 2 * _REACH:
            numbers, sources, targets = self._pending[:, : _WINDOW + 2 * _REACH]
            inner = slice(_REACH, -_REACH)
            self._accumulate(numbers[inner], self._evidence(sources[inner], targets))
            self._pending = self._pending[:, _WINDOW:]

    def _evidence(self, sources: Floats, targets: Floats) -> Floats:
        """Return the evidence of misalignment, indexed by drift, offset and line.

        The row for offset 0 holds the evidence that the lengths have stopped agreeing.
        """
        shifted = sliding_window_view(targets, len(sources))
        usable = (sources > 0) & (shifted > 0) & (shifted[_REACH] > 0)
        own = usable[_REACH]
        if own.sum() < _FEWEST:
            return np.zeros((len(_DRIFTS), *shifted.shape))
        ratios = sliding_window_view(np.log1p(targets), len(sources)) - np.log1p(sources)
        misfits = np.abs(ratios - np.median(ratios[_REACH, own]))
        misfits /= misfits[usable].mean() + 1e-9
        evidence = np.clip(misfits[_REACH] - misfits, -_MOST_EVIDENCE, _MOST_EVIDENCE) - _DRIFTS
        evidence[:, _REACH] = self._disagreement(ratios, usable)
        return np.where(usable, evidence, 0)

    def _disagreement(self, ratios: Floats, usable: NDArray[np.bool_]) -> Floats:
        """Return each line's evidence that source and target lengths have stopped agreeing.

        This uses the change in the length ratio from line to line, since a new kind of text changes
        the ratio's level.
        """
        jumps = np.abs(np.diff(ratios, prepend=ratios[:, :1]))
        spread = jumps[usable].mean() + 1e-9
        own_spread = jumps[_REACH, usable[_REACH]].mean()
        if spread > _LEAST_SPREAD and own_spread < _AGREEING * spread:
            self._agreeing_spread = spread
        if spread < _SORTED_SPREAD * self._agreeing_spread:  # also if lengths have never agreed
            return np.full(jumps.shape[1], -1.0)
        evidence: Floats = np.minimum(jumps[_REACH] / spread, _LARGEST_JUMP) - _UNRELATED
        return evidence

    def _accumulate(self, numbers: Floats, evidence: Floats) -> None:
        """Add a window's evidence to the sums, and record a misalignment if a sum is too high."""
        self._seen += len(numbers)
        totals = self._sums + evidence.cumsum(2)
        sums = totals - np.minimum(0, np.minimum.accumulate(totals, axis=2))
        before = np.concatenate([self._sums[_LOCATING], sums[_LOCATING, :, :-1]], axis=1)
        starts = np.maximum.accumulate(np.where(before <= 0, numbers, self._starts), axis=1)
        self._sums = sums[..., -1:]
        self._starts = starts[:, -1:]
        # A longer corpus has more chances of a false alarm, so the threshold grows with it.
        enough = 1.5 * math.log(2 * _REACH * self._seen) + 6
        alarms = np.flatnonzero(sums[_DETECTING].max(0) > enough)
        if not len(alarms):
            return
        first = alarms[0]
        by_offset = sums[_DETECTING, :, first].copy()
        by_offset[_REACH] = enough / 2  # a definite offset wins if it reached half the threshold
        row = int(by_offset.argmax())
        offset = None if row == _REACH else row - _REACH
        self._found = Misalignment(int(starts[row, first]), offset)
