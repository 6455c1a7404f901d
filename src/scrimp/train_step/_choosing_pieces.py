"""Choosing how large the pieces of a model's calls may be, from measured costs."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from scrimp.train_step._choosing import Cost
from scrimp.train_step._pieces import Pieces

# A shorter chunk spends more on its overhead than recomputing blocks would.
_SHORTEST_WITHOUT_RECOMPUTING = 256

Measure = Callable[[Pieces, int], Cost]  # takes a checkpointing level too


class Leeway(NamedTuple):
    """The smallest pieces that are known to be exact, and the largest that are of any use."""

    smallest: Pieces
    most_rows: int
    most_positions: int


class Chosen(NamedTuple):
    pieces: Pieces
    level: int
    cost: Cost


class _Way(NamedTuple):
    """A form of pieces that has one size to choose."""

    of_size: Callable[[int], Pieces]
    least: int
    least_without_recomputing: int
    most: int


def choose_pieces(measure: Measure, leeway: Leeway, levels: list[int], room: int) -> Chosen:
    """Return the fastest pieces that fit in `room` bytes or, if none do, the smallest.

    `levels` are the checkpointing levels to try, of which the last recomputes the most.
    """
    tried = []
    for way in _ways(leeway):
        for level in levels:

            def chosen(size: int, way: _Way = way, level: int = level) -> Chosen:
                pieces = way.of_size(size)
                return Chosen(pieces, level, measure(pieces, level))

            least = way.least if level == levels[-1] else way.least_without_recomputing
            for start in _starts(way, min(least, way.most)):
                if chosen(start).cost.nbytes <= room:
                    found = _largest(chosen, start, way.most, room)
                    return (
                        found if found.pieces.positions else _filled(chosen, found, way.most, room)
                    )
                tried.append(chosen(start))
    return min(tried, key=lambda each: each.cost.nbytes)


def _ways(leeway: Leeway) -> Iterator[_Way]:
    """Each kind of piece costs one more forward pass, so both together come last."""
    smallest = leeway.smallest
    of_rows = Pieces(smallest.cached, smallest.rows)
    of_positions = Pieces(positions=smallest.positions, longest=smallest.longest)
    if of_rows:
        yield _Way(lambda size: replace(of_rows, rows=size), 1, 1, leeway.most_rows)
    if not of_positions:
        return
    least = smallest.positions
    useful = max(least, _SHORTEST_WITHOUT_RECOMPUTING)
    for base in dict.fromkeys([of_positions, smallest]):
        yield _Way(partial(_with_positions, base), least, useful, leeway.most_positions)


def _with_positions(pieces: Pieces, size: int) -> Pieces:
    return replace(pieces, positions=size)


def _starts(way: _Way, least: int) -> list[int]:
    """Chunks of whole examples need no stored keys, and so may cost less than smaller ones."""
    longest = way.of_size(least).longest
    return [longest, least] if least < longest <= way.most else [least]


def _largest(chosen: Callable[[int], Chosen], known: int, most: int, room: int) -> Chosen:
    """Return the largest size that fits, of `known` times a power of two. `known` fits."""
    sizes = [known << doublings for doublings in range((most // known).bit_length())]
    fits = 0
    too_large = len(sizes)
    trial = too_large - 1
    while fits + 1 < too_large:
        if chosen(sizes[trial]).cost.nbytes <= room:
            fits = trial
            trial += 1
            continue
        too_large = trial
        # Each try is a measured pass, so the next is where a straight line would meet the room.
        low = chosen(sizes[fits]).cost.nbytes
        share = (room - low) / (chosen(sizes[too_large]).cost.nbytes - low)
        estimate = sizes[fits] + share * (sizes[too_large] - sizes[fits])
        trial = max(fits + 1, int(math.log2(estimate / known)))
    return chosen(sizes[fits])


def _filled(chosen: Callable[[int], Chosen], known: Chosen, most: int, room: int) -> Chosen:
    """Try one number of rows between powers of two, as each part has a cost of its own."""
    rows = known.pieces.rows
    if 2 * rows > most:
        return known
    growth = chosen(2 * rows).cost.nbytes - known.cost.nbytes
    more = chosen(rows + int(rows * (room - known.cost.nbytes) / growth))
    return more if more.cost.nbytes <= room else known
