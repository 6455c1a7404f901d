"""Choosing the number of micro-batches and the checkpointing level from measured costs."""

import math
from collections.abc import Callable
from dataclasses import dataclass

_RECOMPUTE_COST = 1 / 3  # relative to a block's forward and backward
_WORTH_A_PROBE = 1.15  # measure again only for this multiple of the rows known to fit


@dataclass(frozen=True)
class Cost:
    """The measured cost of one forward and backward pass over a micro-batch."""

    nbytes: float  # infinite if the pass cannot run this way
    burst: float = 1  # the share of `nbytes` that may be allocated between two memory checks
    flops: int = 0
    fixed_flops: float = 0  # the overhead of a pass of any size, expressed in FLOPs
    unsplit: float = 1  # a row of an unsplit batch needs at most this many times the memory


@dataclass(frozen=True)
class Choice:
    """A way to run a batch, and the memory that it needs."""

    micro_batches: int
    level: int  # the activation checkpointing level
    nbytes: float  # an upper bound
    burst: float = 1


Measure = Callable[[int, int], Cost]  # takes a number of rows and a checkpointing level


def choose(
    measure: Measure, shares: list[float], rows: int, room: int, *, splittable: bool
) -> Choice:
    """Return the fastest choice that fits in `room` bytes or, if none fits, the smallest.

    `shares` gives the fraction of the model that each checkpointing level recomputes.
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
            too_large = Choice(rows // least, level, cost.nbytes)
            leanest = min(leanest, too_large, key=lambda choice: choice.nbytes)
            continue
        choice = _fewest_micro_batches(measure, level, least, rows, room)
        work = max(1, measure(least, 0).flops * rows / least)
        time = slowdown + (choice.micro_batches - 1) * cost.fixed_flops / work
        if time < best_time:
            best, best_time = choice, time
    return best or leanest


def _fewest_micro_batches(measure: Measure, level: int, known: int, rows: int, room: int) -> Choice:
    """Return the choice with the fewest micro-batches that fit, given that `known` rows fit.

    n times the rows cost at most n times as much, so extrapolating by that rule is always safe.
    """
    slope = 0.0  # bytes for each extra row; further rows add at least as much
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
