"""Choosing the number of micro-batches and the checkpointing level from measured costs."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from scrimp.train_step._pieces import WHOLE, Pieces

_RECOMPUTE_COST = 1 / 3  # relative to a block's forward and backward
_WORTH_A_PROBE = 1.15  # measure again only for this multiple of the rows known to fit
_MOST_CHUNKS = 16  # each adds to the autograd graph, which no probe sees


@dataclass(frozen=True)
class Cost:
    """The measured cost of one forward and backward pass over a micro-batch."""

    nbytes: float  # infinite if the pass cannot run this way
    burst: float = 1  # the share of `nbytes` that may be allocated between two memory checks
    flops: int = 0
    fixed_flops: float = 0  # the overhead of a pass of any size, expressed in FLOPs
    saved_bytes: int = 0  # of what a pass keeps and could offload; `nbytes` leaves them out


@dataclass(frozen=True)
class Choice:
    """A way to run a batch, and the memory that it needs.

    Each way of dividing the work is a field here, which `follow_plan` turns into passes.
    """

    micro_batches: int
    level: int  # the activation checkpointing level
    nbytes: float  # an upper bound
    burst: float = 1
    time: float = field(default=1, compare=False)  # relative to one pass with no recomputation
    chunks: int = 0  # in which each block takes a micro-batch; 0 if the weights are not streamed
    saved_bytes: int = 0
    pieces: Pieces = WHOLE


Measure = Callable[[int, int], Cost]  # takes a number of rows and a checkpointing level


def choose(
    measure: Measure, shares: list[float], rows: int, room: int, *, splittable: bool
) -> Choice:
    """Return the fastest choice that fits in `room` bytes or, if none fits, the smallest.

    `shares` gives the fraction of the model that each checkpointing level recomputes.
    """
    best = None
    best_time = math.inf
    leanest = Choice(1, 0, math.inf)
    for level, share in enumerate(shares):
        slowdown = 1 + _RECOMPUTE_COST * share
        if best_time <= slowdown:  # higher levels are only slower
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
            best = replace(choice, time=time)
            best_time = time
    return best or leanest


def choose_streamed(
    measure: Measure, level: int, rows: int, room: int, *, splittable: bool, chunkable: bool
) -> Choice:
    """Return the choice that fits with the fewest reads of the weights, or else the smallest.

    Here `measure` takes a number of rows and of chunks. Each micro-batch reads the weights again,
    and a chunk does not.
    """

    def choice(micro_batches: int, chunks: int) -> Choice:
        cost = measure(_divided(rows, micro_batches), chunks)
        return Choice(micro_batches, level, cost.nbytes, cost.burst, 1, chunks, cost.saved_bytes)

    whole = choice(1, 1)
    if whole.nbytes <= room:
        return whole
    leanest = whole
    if splittable:
        leanest = choice(rows, 1)
        if leanest.nbytes > room:
            return leanest
    micro_batches = 1
    while micro_batches < rows:
        most_chunks = 1
        if chunkable:
            most_chunks = min(_divided(rows, micro_batches), _MOST_CHUNKS)
        found = _fewest_chunks(partial(choice, micro_batches), most_chunks, room)
        if found:
            return found
        if not splittable:
            break
        micro_batches *= 2
    return leanest


def _fewest_chunks(choice: Callable[[int], Choice], most: int, room: int) -> Choice | None:
    """Return a choice that fits with few chunks, or None if not even `most` are likely to."""
    unchunked = choice(1)
    if unchunked.nbytes <= room:
        return unchunked
    chunks = 2
    while chunks <= most:
        found = choice(chunks)
        if found.nbytes <= room:
            return found
        # One part of the cost is divided among the chunks, and the rest is fixed.
        divided = (unchunked.nbytes - found.nbytes) / (1 - 1 / chunks)
        left = room - (unchunked.nbytes - divided)
        if not left > 0:  # it is NaN if both costs are infinite
            break
        # Each try is a measured pass, so the next has at least half as many chunks again.
        chunks = max(math.ceil(divided / left), chunks + _divided(chunks, 2))
    return None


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
        micro_batches = _divided(rows, max(known, int(room / per_row)))
        if micro_batches == 1:
            return Choice(1, level, per_row * rows, cost.burst)
        size = _divided(rows, micro_batches)
        trial = size
        if size <= _WORTH_A_PROBE * known:
            # Part of the cost is fixed, so even where the rule allows no more, more may fit.
            trial = _divided(rows, micro_batches - 1)
        trial = max(trial, min(rows, math.ceil(_WORTH_A_PROBE * known)))
        least_bytes = cost.nbytes + slope * (trial - known)
        if least_bytes > room or measure(trial, level).nbytes > room:
            return Choice(micro_batches, level, per_row * size, cost.burst)
        slope = (measure(trial, level).nbytes - cost.nbytes) / (trial - known)
        known = trial


def _divided(count: int, parts: int) -> int:
    """Divide, and round up."""
    return -(-count // parts)
