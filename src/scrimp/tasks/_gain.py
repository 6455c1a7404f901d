"""Whether a validation differs beyond noise from the one before training."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np

from scrimp.runs._progress import Progress, Scores
from scrimp.text._metrics import Metrics
from scrimp.text._significance import Score, Tallies, p_value

GROUPS = 200  # in which a direction's lines are tallied, so that a checkpoint's copy stays small


def against_the_start(progress: Progress, tallies: Tallies, score: Score) -> Scores:
    """Return the `p_value` to add to a validation's scores. Before training, keep its tallies."""
    if not progress.step:
        progress.start_tallies = tallies.tolist()
    elif np.shape(progress.start_tallies) == tallies.shape:
        return {"p_value": p_value(progress.start_tallies, tallies, score)}
    return {}


def bleu_against_the_start(progress: Progress, directions: Sequence[Metrics]) -> Scores:
    """The same for the mean BLEU of some directions, whose tallies go side by side."""
    parts = [metrics.tallies("bleu") for metrics in directions]
    rows = min(map(len, parts), default=0)
    if not rows:
        return {}

    def mean_bleu(sums: list[float]) -> float:
        pairs = zip(directions, np.reshape(sums, (len(directions), -1)).tolist(), strict=True)
        return fmean(metrics.score_of("bleu", own) for metrics, own in pairs)

    return against_the_start(progress, np.hstack([_folded(p, rows) for p in parts]), mean_bleu)


def _folded(tallies: Tallies, rows: int) -> Tallies:
    return np.stack([tallies[row::rows].sum(0) for row in range(rows)])
