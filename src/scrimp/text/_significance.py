"""Whether two systems differ beyond noise, by a paired bootstrap (Koehn, 2004).

The draws and the statistic are those of sacreBLEU's `--paired-bs`. That holds all its draws at
once, which takes about 100 KB a line, so here they come one at a time.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike, NDArray

# A row for each line or group of lines. The sum of any rows gives their score.
Tallies = NDArray[np.float64]
Score = Callable[[list[float]], float]

MOST_ROWS = 10_000  # further lines share these, so that memory does not grow
FEWEST_ROWS = 20  # the spread of fewer says too little about the noise
SIGNIFICANT = 0.05
_DRAWS = 1000
_SEED = 12345  # sacreBLEU's


def p_value(first: ArrayLike, second: ArrayLike, score: Score) -> float | None:
    """Return how often noise alone would give so large a difference, or None with too few rows."""
    systems = np.asarray(first, np.float64), np.asarray(second, np.float64)
    rows = len(systems[0])
    if rows < FEWEST_ROWS:
        return None

    def difference(weights: NDArray[np.float64]) -> float:
        one, other = (score(np.einsum("r,rc->c", weights, each).tolist()) for each in systems)
        return abs(one - other)

    rng = np.random.default_rng(_SEED)
    draws = (np.bincount(rng.choice(rows, rows), minlength=rows) for _ in range(_DRAWS))
    differences = np.array([difference(counts.astype(np.float64)) for counts in draws])
    # sacreBLEU leaves ties out, and so finds that a system differs from itself.
    as_large = np.count_nonzero(differences - differences.mean() >= difference(np.ones(rows)))
    return (int(as_large) + 1) / (_DRAWS + 1)


def mean_loss(sums: list[float]) -> float:
    """The `Score` of rows that have a summed loss and its count of tokens."""
    loss, tokens = sums
    return loss / max(1, tokens)


def verdict(p: float | None) -> str:
    """Return the end of a sentence about a difference."""
    if p is None:
        return f"may be noise, as it takes {FEWEST_ROWS} examples to tell"
    return f"{'is beyond' if p < SIGNIFICANT else 'may be'} noise (p = {p:.3f})"
