"""Random numbers as a pure function of a key, so that a resumed run needs no generator state."""

from enum import IntEnum, unique

import numpy as np
from numpy.typing import NDArray

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


@unique
class Stream(IntEnum):
    """The id of each random stream. Changing a number changes how saved runs continue."""

    DROPOUT_POOL = 0
    DROPOUT_TOKEN = 1
    DROPOUT_SITE = 2

    POOL_ORDER = 10
    LENGTH_TIES = 11
    BATCH_ORDER = 12

    WORD_SHUFFLE = 20
    WORD_DROP = 21
    WORD_BLANK = 22

    WORD_SWAP = 30
    SWAP_LANGUAGE = 31

    EMBEDDING_INIT = 40
    EXAMPLE_ORDER = 50
    SAMPLING = 51


def keyed_bits(*key: int | NDArray[np.integer]) -> NDArray[np.uint64]:
    """Return 64 well-mixed bits for each key. Array parts of `key` broadcast together.

    Every part goes through the SplitMix64 finaliser (Steele, Lea and Flood, 2014). Data order
    and dropout masks depend on these exact bits: changing them changes how saved runs continue.
    """
    bits = np.zeros(1, np.uint64)
    for part in key:
        bits = (bits ^ _unsigned(part)) + _GOLDEN
        bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        bits ^= bits >> np.uint64(31)
    return bits


def keyed_uniform(*key: int | NDArray[np.integer]) -> NDArray[np.float64]:
    """Return a uniform number in [0, 1) for each key, from the 53 bits that a float can hold."""
    return (keyed_bits(*key) >> np.uint64(11)).astype(np.float64) / 2**53


def keyed_order(count: int, *key: int) -> NDArray[np.intp]:
    """Return the permutation of `range(count)` that `key` determines."""
    return np.argsort(keyed_bits(*key, np.arange(count)), kind="stable")


def _unsigned(part: int | NDArray[np.integer]) -> np.uint64 | NDArray[np.uint64]:
    if isinstance(part, int):
        return np.uint64(part % 2**64)
    return part.astype(np.uint64)
