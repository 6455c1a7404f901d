"""What a traced pass leaves behind in the model. Only the last micro-batch's changes are kept."""

from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from scrimp.train_step.restoring._model_state import ModelState
from scrimp.train_step.tracing._dependence import Along
from scrimp.train_step.tracing._facts import Facts, rounded
from scrimp.utils._pytree import map_leaves


class StateChanges:
    """The changes to some modules, from when this is made."""

    def __init__(self, modules: Iterable[nn.Module], facts: Facts) -> None:
        self._state = ModelState(modules)
        self._facts = facts

    def obstacle(self) -> str | None:
        """Name any state that follows the rows' values."""
        attributes = self._state.attributes
        for name, old, new in attributes.changed():
            # An output that is only put by, such as attention weights, is no state.
            if self._has_rows(new) and self._was_used(old):
                return f"{name} follows the batch's values"
        for name, tensor in self._state.named_tensors():
            if self._has_rows(tensor):
                return f"{name} follows the batch's values"
        for name, items, length in attributes.lists:
            if not all(map(self._is_by_row, _numbers_in(items[length:]))):
                return f"{name} collects a number for each batch"
        return None

    def values(self) -> dict[str, Hashable]:
        """Return the state that has values, each under the reason to give if it differs."""
        found: dict[str, Any] = dict(self._state.named_tensors())
        for name, _, new in self._state.attributes.changed():
            if not isinstance(new, Tensor):
                # Modules of one class have the same names, so their values are chained.
                earlier = found.get(name, ())
                found[name] = (earlier, self._summary(new))
        return {f"{name} follows the batch": self._summary(value) for name, value in found.items()}

    def _summary(self, value: Any) -> Any:
        """Return something that `==` can compare."""
        if isinstance(value, np.ndarray):
            return value.tobytes()
        if not isinstance(value, Tensor):
            return value
        if value.layout != torch.strided:
            return None
        total = self._facts.total(value)
        return None if total is None else rounded(total)

    def _was_used(self, value: Any) -> bool:
        return isinstance(value, Tensor) and self._facts.was_used(value)

    def _has_rows(self, value: Any) -> bool:
        is_plain = isinstance(value, Tensor) and value.layout == torch.strided
        return is_plain and self._facts.dependence(value) is not None

    def _is_by_row(self, value: Tensor | float) -> bool:
        if not isinstance(value, Tensor):
            return False
        return isinstance(self._facts.dependence(value), Along | None)


def _numbers_in(items: list[Any]) -> list[Tensor | float]:
    numbers: list[Tensor | float] = []
    map_leaves(items, numbers.append, lambda leaf: isinstance(leaf, Tensor | float))
    return numbers
