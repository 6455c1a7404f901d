"""The optimizers by name, and the size of their state. Plain arithmetic, for the planner too."""

import math
from collections.abc import Iterable
from typing import Literal

from scrimp.distributed._launch import even_split

Kind = Literal["adamw", "adamw8bit", "adafactor"]

BLOCK = 256  # elements that share a scale in 8 bits


def shard_sizes(count: int, ranks: int) -> list[int]:
    """Each rank's share of the dense weights. No block is split."""
    return even_split(count, ranks, BLOCK)


def factors(shape: tuple[int, ...]) -> int:
    """Numbers that Adafactor keeps for a weight: a matrix's row and column means, or a vector."""
    return sum(shape)


def state_bytes(kind: Kind, shapes: Iterable[tuple[int, ...]], ranks: int) -> tuple[int, int]:
    """On one rank: what could be streamed, and what could not."""
    if kind == "adafactor":
        return 0, 4 * sum(map(factors, shapes))
    own = shard_sizes(sum(map(math.prod, shapes)), ranks)[0]
    blocks = -(-own // BLOCK)
    return (8 * own, 0) if kind == "adamw" else (2 * BLOCK * blocks, 8 * blocks)
