"""Taking the stand-ins that a rehearsal has made out of `functools` caches."""

import functools
import gc
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import Tensor

_CACHE = type(functools.cache(print))
_DEPTH = 3  # the cache's table, a tuple of results, and a tensor


def clear_caches_that_hold(is_stand_in: Callable[[Tensor], bool]) -> None:
    """Models cache masks and tables of positions. A real pass would take a stand-in for zeros."""
    caches: set[Any] = {each for each in gc.get_objects() if type(each) is _CACHE}
    if gc.get_freeze_count():  # the collector does not list what `gc.freeze` has set aside
        caches |= _named_caches(len(sys.modules))
    for cache in caches:
        is_in_use = cache.cache_info().currsize > 0
        if is_in_use and any(map(is_stand_in, _tensors_held_by(cache))):
            cache.cache_clear()


@functools.lru_cache(maxsize=1)
def _named_caches(_module_count: int) -> set[Any]:
    """Return the caches among the modules' functions and their classes' methods.

    The argument only makes the search run again after an import.
    """
    modules = (each for each in list(sys.modules.values()) if type(each) is ModuleType)
    values = [each for module in modules for each in vars(module).values()]
    classes = {id(each): each for each in values if issubclass(type(each), type)}
    values += [each for kind in classes.values() for each in vars(kind).values()]
    values += [each.__func__ for each in values if type(each) in (staticmethod, classmethod)]
    return {each for each in values if type(each) is _CACHE}


def _tensors_held_by(cache: object) -> list[Tensor]:
    tensors: list[Tensor] = []
    holders = [cache]
    for _ in range(_DEPTH):
        held = gc.get_referents(*holders)
        tensors += [each for each in held if issubclass(type(each), Tensor)]
        holders = [each for each in held if issubclass(type(each), dict | list | tuple)]
    return tensors
