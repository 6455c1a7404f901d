"""Taking the stand-ins that a rehearsal has made out of `functools` caches."""

import functools
import gc
from collections.abc import Callable
from typing import Any

from torch import Tensor

_CACHE = type(functools.cache(print))
_DEPTH = 3  # the cache's table, a tuple of results, and a tensor


def clear_caches_that_hold(is_stand_in: Callable[[Tensor], bool]) -> None:
    """Models cache masks and tables of positions. A real pass would take a stand-in for zeros."""
    caches: list[Any] = [each for each in gc.get_objects() if type(each) is _CACHE]
    for cache in caches:
        if cache.cache_info().currsize and any(map(is_stand_in, _tensors_held_by(cache))):
            cache.cache_clear()


def _tensors_held_by(cache: object) -> list[Tensor]:
    tensors: list[Tensor] = []
    holders = [cache]
    for _ in range(_DEPTH):
        held = gc.get_referents(*holders)
        tensors += [each for each in held if issubclass(type(each), Tensor)]
        holders = [each for each in held if issubclass(type(each), dict | list | tuple)]
    return tensors
