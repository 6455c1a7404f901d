"""Finding the state that a model, its hooks and a loss function can change when they run."""

import sys
import sysconfig
from collections import deque
from collections.abc import Iterable, Iterator
from functools import cache, partial
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any

from torch import nn

CONTAINERS = dict, list, set, deque
_MOST_KEYS, _MOST_ITEMS = 500, 32  # a larger dict, or other container, is data and is not searched
_DEPTH = 5  # references followed from a module or a root
_PLAIN = {int, float, bool, str, bytes, type(None)}


def reachable(roots: Iterable[object]) -> Iterator[object]:
    """Yield the roots and what they refer to, each once.

    The search enters modules, containers, closures and the user's own functions and objects. It
    stays out of libraries' objects, such as data loaders and loggers, unless they are hooks.
    """
    seen: dict[int, object] = {}
    waiting = deque((root, _DEPTH) for root in roots)
    while waiting:
        value, depth = waiting.popleft()
        if id(value) not in seen:
            seen[id(value)] = value
            yield value
            depth = _DEPTH if isinstance(value, nn.Module) else depth - 1
            if depth >= 0:
                waiting.extend((v, depth) for v in _referents(value) if type(v) not in _PLAIN)


def globals_of(function: FunctionType) -> list[str]:
    """Return the names of the globals that a function of the user's may rebind."""
    if _is_library(function.__module__):
        return []
    return [name for name in function.__code__.co_names if name in function.__globals__]


def _referents(value: Any) -> Iterable[object]:
    if isinstance(value, (*CONTAINERS, tuple)):
        if isinstance(value, dict):
            return list(value.values()) if len(value) <= _MOST_KEYS else ()
        return list(value) if len(value) <= _MOST_ITEMS else ()
    if isinstance(value, FunctionType):
        named = (value.__globals__[name] for name in globals_of(value))
        return *(value.__closure__ or ()), *(value.__defaults__ or ()), *named
    if isinstance(value, MethodType):
        return value.__self__, value.__func__
    if isinstance(value, partial):
        return value.func, *value.args, *value.keywords.values()
    if isinstance(value, CellType):
        return cell_contents(value)
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, type):
        is_the_users = issubclass(value, nn.Module) and not _is_library(value.__module__)
        return [*vars(value).values(), *value.__bases__] if is_the_users else ()
    if not hasattr(value, "__dict__"):
        return ()
    package = type(value).__module__
    is_hook = callable(value) and not package.startswith("scrimp.")
    entered = isinstance(value, nn.Module | SimpleNamespace) or is_hook or not _is_library(package)
    if isinstance(value, nn.Module) and not _is_library(package):
        return vars(value), type(value)  # for its tables, and the globals that its methods use
    return [vars(value)] if entered else ()


def cell_contents(cell: Any) -> list[object]:
    """Return a list of the value of a closure's variable, which is empty if it has none yet."""
    try:
        return [cell.cell_contents]
    except ValueError:
        return []


@cache
def _is_library(module: str | None) -> bool:
    package = (module or "").partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    installed = "site-packages" in file or file.startswith(sysconfig.get_path("purelib"))
    return package == "scrimp" or package in sys.stdlib_module_names or installed
