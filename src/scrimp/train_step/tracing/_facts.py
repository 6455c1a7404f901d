"""What a trace knows about each tensor, and what it has found out about the whole pass."""

import math
import weakref
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from scrimp.train_step.tracing._dependence import Along, Crossed, Dependence, Summed
from scrimp.train_step.tracing._ghosts import Ghost, twin_of
from scrimp.train_step.tracing._patterns import (
    Pattern,
    covers_its_storage,
    pattern_of,
    read,
    written,
)


@dataclass
class Fact:
    """What is known about one storage."""

    contents: Pattern | Summed | Crossed | None = None
    has_values: bool = True
    is_from_weights: bool = False  # or else it follows from the batch alone
    is_likely_true: bool = False  # as the result of `all` is, in a check that passes
    scale: float = 1.0  # by which a penalty on the weights alone has been multiplied


class Facts:
    """The facts about all storages. One that no operation has made depends on no row.

    Attributes:
        rows: The rows of the pass that is running.
        tables: Hashes of the tensors that were made of Python's data, and held no rows.
        checks: For each line that raised unless a made-up truth value was so, that value.
    """

    def __init__(
        self, weights: Iterable[Tensor], tables: set[int], checks: dict[Hashable, bool]
    ) -> None:
        self.rows: Sequence[int] = ()
        self.tables = tables
        self.checks = checks
        self._facts: weakref.WeakKeyDictionary[Any, Fact] = weakref.WeakKeyDictionary()
        for weight in weights:  # now, as `weight.data` would not show what it is
            self.of(weight)

    def of(self, tensor: Tensor) -> Fact:
        storage = twin_of(tensor).untyped_storage()
        fact = self._facts.get(storage)
        if fact is None:
            # A weight's values are never used: they may be on a disk.
            is_weight = isinstance(tensor, nn.Parameter)
            has_values = not is_weight and not isinstance(tensor, Ghost)
            fact = self._facts[storage] = Fact(None, has_values, is_weight)
        return fact

    def total(self, value: Tensor | float) -> float | None:
        """Return the sum of a tensor's values, or None if it has none."""
        if not isinstance(value, Tensor):
            return value
        return abs(value.sum().item()) if self.of(value).has_values else None

    def was_used(self, tensor: Tensor) -> bool:
        return twin_of(tensor).untyped_storage() in self._facts

    def dependence(self, tensor: Tensor) -> Dependence:
        contents = self.of(tensor).contents
        if not tensor.numel():
            return None
        return read(contents, twin_of(tensor)) if isinstance(contents, Pattern) else contents

    def write(self, tensor: Tensor, dependence: Dependence) -> None:
        """Record that the elements of `tensor` now have this dependence."""
        fact = self.of(tensor)
        tensor = twin_of(tensor)
        if not tensor.numel():
            return
        if covers_its_storage(tensor):
            is_along = isinstance(dependence, Along)
            fact.contents = pattern_of(tensor, dependence) if is_along else dependence  # type: ignore[arg-type, assignment]
        elif dependence is None or isinstance(fact.contents, Crossed):
            pass
        elif isinstance(dependence, Along) and not isinstance(fact.contents, Summed):
            fact.contents = written(fact.contents, tensor, dependence)
        elif isinstance(dependence, Summed) and not isinstance(fact.contents, Pattern):
            fact.contents = dependence.plus(fact.contents)
        else:
            fact.contents = dependence if isinstance(dependence, Crossed) else Crossed()

    def begin_pass(self, rows: Sequence[int]) -> None:
        """Whatever has outlived an earlier pass brings that one's rows into this one."""
        self.rows = rows
        for fact in self._facts.values():
            if fact.contents is not None:
                fact.contents = Crossed("through something that one pass keeps for the next")


@dataclass
class Findings:
    """What one pass shows besides the dependence of its results.

    Attributes:
        constants: The numbers that came from outside torch or from a row's place in the batch,
            each with the rows that it was applied to. A split must not change them.
        draws: The shapes of the random numbers that were drawn.
        doubt: Why the trace cannot be trusted, if it cannot.
        varies: Whether a batch of the same size with other values could have another structure.
        has_read_sizes: Whether values may have decided a size, as when padding is trimmed. A row's
            number of terms may then depend on the others, at no cost to the result.
    """

    constants: dict[Hashable, set[int]] = field(default_factory=lambda: defaultdict(set))
    draws: list[tuple[int, ...]] = field(default_factory=list)
    doubt: str | None = None
    varies: bool = False
    has_read_sizes: bool = False

    def note(self, numbers: Iterable[float], rows: Iterable[int]) -> None:
        self.constants[tuple(map(rounded, numbers))].update(rows)


def rounded(number: float) -> float | None:
    """Drop the digits that depend on the order of a sum. Return None for NaN and infinity."""
    return float(f"{number:.5g}") if math.isfinite(number) else None
