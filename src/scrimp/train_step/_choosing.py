"""From measured costs to micro-batches and blocks to recompute. Plain arithmetic."""

import math
from collections.abc import Callable
from dataclasses import dataclass

_RECOMPUTE_COST = 1 / 3  # of a block's forward and backward
_WORTH_A_PROBE = 1.15  # times the rows that are known to fit


@dataclass(frozen=True)
class Cost:
    """Of one pass over some rows."""

    nbytes: float  # infinite if the pass cannot run this way
    burst: float = 1  # the share of that which may be allocated between two looks at the process
    flops: int = 0
    fixed_flops: float = 0  # what any pass wastes, however few its rows, as so much arithmetic
    unsplit: float = 1  # at most how many times dearer a row is in a batch that is left whole


@dataclass(frozen=True)
class Choice:
    micro_batches: int
    level: int  # of the ladder of blocks to recompute
    nbytes: float  # at most
    burst: float = 1


Measure = Callable[[int, int], Cost]  # of so many rows, on a rung


def choose(
    measure: Measure, shares: list[float], rows: int, room: int, *, splittable: bool
) -> Choice:
    """The fastest way that fits in `room` or, if none does, the leanest.

    `shares` is how much of the model each rung recomputes.
    """
    best, best_time = None, math.inf
    leanest = Choice(1, 0, math.inf)
    for level, share in enumerate(shares):
        slowdown = 1 + _RECOMPUTE_COST * share
        if best_time <= slowdown:
            break
        least = 1 if splittable else rows
        cost = measure(least, level)
        if cost.nbytes > room:
            leanest = min(
                leanest, Choice(rows // least, level, cost.nbytes), key=lambda c: c.nbytes
            )
            continue
        choice = _fewest_micro_batches(measure, level, least, rows, room)
        work = max(1, measure(least, 0).flops * rows / least)
        time = slowdown + (choice.micro_batches - 1) * cost.fixed_flops / work
        if time < best_time:
            best, best_time = choice, time
    return best or leanest


def _fewest_micro_batches(measure: Measure, level: int, known: int, rows: int, room: int) -> Choice:
    """n times the rows cost at most n times as much, so growing by that rule is always safe."""
    slope = 0.0  # more rows add at least what the last ones did
    while True:
        cost = measure(known, level)
        if known == rows:
            return Choice(1, level, cost.nbytes, cost.burst)
        per_row = max(1, cost.nbytes) / known
        micro_batches = -(-rows // max(known, int(room / per_row)))
        if micro_batches == 1 and per_row * rows * cost.unsplit <= room:
            return Choice(1, level, per_row * rows * cost.unsplit, cost.burst)
        micro_batches = max(2, micro_batches)
        size = -(-rows // micro_batches)
        # Part of the cost is fixed, so even where the rule allows no more, more may fit.
        trial = size if size > _WORTH_A_PROBE * known else -(-rows // (micro_batches - 1))
        trial = max(trial, min(rows, math.ceil(_WORTH_A_PROBE * known)))
        trial = rows if per_row * rows <= room else trial
        if cost.nbytes + slope * (trial - known) > room or measure(trial, level).nbytes > room:
            return Choice(micro_batches, level, per_row * size, cost.burst)
        known, slope = trial, (measure(trial, level).nbytes - cost.nbytes) / (trial - known)
