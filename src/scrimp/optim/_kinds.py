"""The optimizers' names and state sizes. This is plain arithmetic, which the planner uses too."""

import math
from collections.abc import Iterable
from typing import Literal

from scrimp.distributed._launch import even_split

Kind = Literal["adamw", "adamw8bit", "adafactor"]

BLOCK = 256  # elements that share one scale in 8-bit AdamW
_MOMENTS = 2
_FP32 = 4  # bytes


def shard_sizes(count: int, ranks: int) -> list[int]:
    """Return the size of each rank's ZeRO-1 shard of the dense weights. No block is split."""
    return even_split(count, ranks, BLOCK)


def factors(shape: tuple[int, ...]) -> int:
    """Return the size of Adafactor's state: a matrix's rows plus columns, or a vector's length."""
    return sum(shape)


def state_bytes(kind: Kind, shapes: Iterable[tuple[int, ...]], ranks: int) -> tuple[int, int]:
    """Return one rank's bytes of optimizer state as (can be offloaded, must stay in memory)."""
    if kind == "adafactor":
        return 0, _FP32 * sum(map(factors, shapes))
    own = shard_sizes(sum(map(math.prod, shapes)), ranks)[0]
    if kind == "adamw":
        return _MOMENTS * _FP32 * own, 0
    blocks = -(-own // BLOCK)  # each has a byte for every element, and one scale
    return _MOMENTS * BLOCK * blocks, _MOMENTS * _FP32 * blocks
