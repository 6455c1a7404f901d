"""The plain attributes of modules, such as a count of calls, which a forward pass may change."""

import operator
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from torch import Tensor, nn

from scrimp.recompute._forward_hooks import ForwardHooks

_TORCHS_OWN = frozenset(vars(nn.Module()))  # its tables of weights, buffers, children and hooks
_PLAIN = (int, float, str, type(None), np.generic, np.ndarray, Tensor)
_LARGEST_ARRAY = 2**16  # bytes; a larger one is data
_MOST_KEYS = 500  # likewise


class Attributes:
    """The numbers, arrays and tensors that some modules name now, also in dicts of their own.

    Attributes:
        tables: Each module's attributes and each such dict, with its name and a copy.
        lists: The lists in those, each with its name and its length.
    """

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self.tables: list[tuple[str, dict[Any, Any], dict[Any, Any]]] = []
        self.lists: list[tuple[str, list[Any], int]] = []
        self._arrays: list[tuple[Any, Any]] = []
        modules = list(modules)
        self._hooks = ForwardHooks(modules)
        for module in modules:
            if not _is_a_metric(module):
                self._add(type(module).__name__, vars(module), is_a_module=True)

    def tensors(self) -> Iterator[Tensor]:
        for _, _, saved in self.tables:
            yield from (value for value in saved.values() if isinstance(value, Tensor))

    def changed(self) -> Iterator[tuple[str, Any, Any]]:
        """Yield the name, the old value and the new value of each that has changed."""
        for owner, table, saved in self.tables:
            for key in _changed_keys(table, saved):
                yield f"{owner}.{key}", saved.get(key), table.get(key)
        for array, copy in self._arrays:
            if array.tobytes() != copy.tobytes():
                yield "a NumPy array", copy, array

    def restore(self) -> None:
        self._hooks.restore()
        for _, table, saved in self.tables:
            for key in _changed_keys(table, saved):
                if key in saved:
                    table[key] = saved[key]
                else:
                    del table[key]
        for array, copy in self._arrays:
            array[...] = copy

    def shorten_lists(self) -> None:
        """Take off what has been appended since."""
        for _, items, length in self.lists:
            del items[length:]

    def _add(self, name: str, table: dict[Any, Any], *, is_a_module: bool) -> None:
        self.tables.append((name, table, dict(table)))
        for key in table.keys() - _TORCHS_OWN:
            value = table[key]
            if isinstance(value, list):
                self.lists.append((f"{name}.{key}", value, len(value)))
            elif isinstance(value, dict) and is_a_module and len(value) <= _MOST_KEYS:
                self._add(f"{name}.{key}", value, is_a_module=False)
            elif isinstance(value, np.ndarray) and _is_state(value):
                self._arrays.append((value, value.copy()))


def _changed_keys(table: dict[Any, Any], saved: dict[Any, Any]) -> list[Any]:
    """Return the keys of the plain values that were added, removed or replaced."""
    if len(table) == len(saved) and all(map(operator.is_, table.values(), saved.values())):
        return []
    changed = []
    for key in saved | table:
        is_the_same = key in saved and key in table and table[key] is saved[key]
        if is_the_same:
            continue
        if isinstance(table.get(key), _PLAIN) and isinstance(saved.get(key), _PLAIN):
            changed.append(key)
    return changed


def _is_state(array: Any) -> bool:
    return bool(array.flags.writeable and array.nbytes <= _LARGEST_ARRAY)


def _is_a_metric(module: nn.Module) -> bool:
    """A torchmetrics `Metric` is made to add up its calls, in whatever parts the batch comes."""
    return hasattr(type(module), "add_state")
