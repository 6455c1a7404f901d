"""Copies of the state that a pass over a model changes."""

import operator
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import CellType, FunctionType
from typing import Any

from torch import Tensor, nn

from scrimp.memory._devices import Device
from scrimp.train_step.restoring._generators import Generators
from scrimp.train_step.restoring._model_state import ModelState
from scrimp.train_step.restoring._reachable import (
    CONTAINERS,
    cell_contents,
    globals_of,
    reachable,
)
from scrimp.train_step.restoring._values import Values, WriteGuard, needs_copy

_MOST_ITEMS = 10_000  # in a container that is copied; a larger one is data or a log


class Snapshot:
    """A copy of the random state, and of what a model and the functions in `others` can reach.

    That is their tensors, attributes, containers, and closed-over and global variables. A weight or
    a large tensor is copied only when `guard` sees that it is about to change.
    """

    def __init__(self, model: nn.Module, others: Iterable[object], device: Device) -> None:
        found: list[Any] = list(reachable([*model.modules(), *others]))
        self.generators = Generators(found, device)
        self.random_state = self.generators.state()
        self.modules = [value for value in found if isinstance(value, nn.Module)]
        self.state = ModelState(self.modules)
        tensors = [value for value in found if type(value) in (Tensor, nn.Parameter)]
        copied = set(self.state.copied)
        self._tensors = Values(t for t in tensors if needs_copy(t) and t not in copied)
        self.guard = WriteGuard(tensors, self._tensors)
        self._containers = [(v, _items(v)) for v in found if isinstance(v, CONTAINERS)]
        self._cells = [(v, cell_contents(v)) for v in found if isinstance(v, CellType)]
        functions = (value for value in found if isinstance(value, FunctionType))
        self._globals = [(each.__globals__, _global_values(each)) for each in functions]

    def restore(self) -> None:
        for container, items in self._containers:
            _refill(container, items)
        for cell, contents in self._cells:
            if contents:
                cell.cell_contents = contents[0]
        for namespace, values in self._globals:
            namespace.update(values)
        self._tensors.restore()
        self.state.restore()
        self.generators.restore(self.random_state)


def _global_values(function: FunctionType) -> dict[str, object]:
    return {name: function.__globals__[name] for name in globals_of(function)}


def _items(container: Any) -> list[Any] | int:
    """Return a dict's keys and then its values, or other items, or the length if that is large."""
    if len(container) > _MOST_ITEMS:
        return len(container)
    if isinstance(container, dict):
        return [*container, *container.values()]
    return [*container]


def _refill(container: Any, items: list[Any] | int) -> None:
    """Give a container back what `_items` found in it."""
    if isinstance(items, int):
        if isinstance(container, list):  # a long log can still lose what was appended
            del container[items:]
        return
    if _still_holds(container, items):
        return
    container.clear()
    if isinstance(container, dict):
        count = len(items) // 2
        for key, value in zip(items[:count], items[count:], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)


def _still_holds(container: Any, items: list[Any]) -> bool:
    now = _items(container)
    return isinstance(now, list) and len(now) == len(items) and all(map(operator.is_, now, items))


@contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    """Put the model in eval mode inside the context, and then each module back in its own mode."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training
