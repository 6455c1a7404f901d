"""Finding the state that a model, its hooks and a loss function can change when they run."""

import sys
import sysconfig
from collections import deque
from collections.abc import Iterable, Iterator
from functools import cache, partial
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any

from torch import nn

CONTAINERS = (dict, list, set, deque)
# A larger dict, or other container, is data and is not searched.
_MOST_KEYS = 500
_MOST_ITEMS = 32
_DEPTH = 5  # references followed from a module or a root
_PLAIN = {int, float, bool, str, bytes, type(None)}  # these never change, and refer to nothing


def reachable(roots: Iterable[object]) -> Iterator[object]:
    """Yield the roots and what they refer to, each once.

    The search enters modules, containers, closures and the user's own functions and objects. It
    stays out of libraries' objects, such as data loaders and loggers, unless they are hooks.
    """
    seen: dict[int, object] = {}
    waiting = deque((root, _DEPTH) for root in roots)
    while waiting:
        value, depth = waiting.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value  # held, so that no other object can get its id
        yield value
        depth = _DEPTH if isinstance(value, nn.Module) else depth - 1
        if depth >= 0:
            waiting.extend((each, depth) for each in _referents(value) if type(each) not in _PLAIN)


def globals_of(function: FunctionType) -> list[str]:
    """Return the names of the globals that a function of the user's may rebind."""
    if _is_library(function.__module__):
        return []
    return [name for name in function.__code__.co_names if name in function.__globals__]


def _referents(value: Any) -> Iterable[object]:
    if isinstance(value, (*CONTAINERS, tuple)):
        return _in_container(value)
    if isinstance(value, FunctionType):
        return _in_function(value)
    if isinstance(value, MethodType):
        return value.__self__, value.__func__
    if isinstance(value, partial):
        return value.func, *value.args, *value.keywords.values()
    if isinstance(value, CellType):
        return cell_contents(value)
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, type):
        return _in_class(value)
    if hasattr(value, "__dict__"):
        return _in_instance(value)
    return ()


def _in_container(container: Any) -> Iterable[object]:
    if isinstance(container, dict):
        if len(container) <= _MOST_KEYS:
            return list(container.values())
    elif len(container) <= _MOST_ITEMS:
        return list(container)
    return ()


def _in_function(function: FunctionType) -> Iterable[object]:
    cells = function.__closure__ or ()
    defaults = function.__defaults__ or ()
    named = (function.__globals__[name] for name in globals_of(function))
    return *cells, *defaults, *named


def _in_class(kind: type) -> Iterable[object]:
    is_the_users_module = issubclass(kind, nn.Module) and not _is_library(kind.__module__)
    if not is_the_users_module:
        return ()
    return [*vars(kind).values(), *kind.__bases__]


def _in_instance(value: object) -> Iterable[object]:
    package = type(value).__module__
    is_the_users = not _is_library(package)
    if is_the_users and isinstance(value, nn.Module):
        return vars(value), type(value)  # for its tables, and the globals that its methods use
    is_a_hook = callable(value) and not package.startswith("scrimp.")
    if is_the_users or is_a_hook or isinstance(value, nn.Module | SimpleNamespace):
        return [vars(value)]
    return ()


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
