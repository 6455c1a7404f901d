"""A random order of any number of examples that takes no memory."""

import numpy as np
from numpy.typing import NDArray

from scrimp.utils._keys import keyed_bits

_ROUNDS = 6  # four suffice in theory, but not for the few bits of a small dataset


def shuffled(places: range, count: int, *key: int) -> list[int]:
    """Return these places of the permutation of `range(count)` that `key` determines.

    A Feistel network permutes the numbers below a power of four. One that lands past `count` goes
    through it again until it does not (Black and Rogaway, 2002).
    """
    half_bits = max(1, ((count - 1).bit_length() + 1) // 2)
    numbers = _permuted(np.array(places, np.uint64), half_bits, key)
    while (numbers >= count).any():
        is_past = numbers >= count
        numbers[is_past] = _permuted(numbers[is_past], half_bits, key)
    return [int(number) for number in numbers]


def _permuted(
    numbers: NDArray[np.uint64], half_bits: int, key: tuple[int, ...]
) -> NDArray[np.uint64]:
    shift = np.uint64(half_bits)
    mask = np.uint64(2**half_bits - 1)
    left = numbers >> shift
    right = numbers & mask
    for turn in range(_ROUNDS):
        mixed = left ^ (keyed_bits(*key, turn, right) & mask)
        left = right
        right = mixed
    return np.asarray((left << shift) | right, np.uint64)
