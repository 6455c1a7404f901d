"""What a trace knows about each tensor, and what it has found out about the whole pass."""

import math
import weakref
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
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

# For each number from outside torch, the rows that it was applied to.
Constants = dict[Hashable, set[int]]


@dataclass
class Fact:
    """What is known about one storage."""

    contents: Pattern | Summed | Crossed | None = None
    has_values: bool = True
    is_from_weights: bool = False  # or else it follows from the batch alone
    is_likely_true: bool = False  # as the result of `all` is, in a check that passes
    scale: float = 1.0  # by which a penalty on the weights alone has been multiplied

    def write(self, tensor: Tensor, dependence: Dependence) -> None:
        """Record the dependence of the part of this storage that `tensor` views."""
        if not covers_its_storage(tensor):
            self._write_part(tensor, dependence)
        elif isinstance(dependence, Along):
            self.contents = pattern_of(tensor, dependence)
        else:
            self.contents = dependence

    def lose_values(self) -> None:
        """A write was only traced, so what the storage holds is out of date."""
        self.has_values = False

    def note_weights(self) -> None:
        self.is_from_weights = True

    def note_result(self, *, is_from_weights: bool, scale: float, is_likely_true: bool) -> None:
        """Record what the operator that has written to this storage says of it."""
        self.is_from_weights |= is_from_weights
        self.scale = scale
        self.is_likely_true = is_likely_true

    def carry_over(self) -> None:
        """Whatever has outlived an earlier pass brings that one's rows into the next."""
        if self.contents is not None:
            self.contents = Crossed("through something that one pass keeps for the next")

    def _write_part(self, tensor: Tensor, dependence: Dependence) -> None:
        """The old dependence stays as well, which errs on the side of keeping a batch whole."""
        old = self.contents
        if dependence is None or isinstance(old, Crossed):
            return
        if isinstance(dependence, Along) and not isinstance(old, Summed):
            self.contents = written(old, tensor, dependence)
        elif isinstance(dependence, Summed) and not isinstance(old, Pattern):
            self.contents = dependence.plus(old)
        elif isinstance(dependence, Crossed):
            self.contents = dependence
        else:
            self.contents = Crossed()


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
            fact = Fact(has_values=has_values, is_from_weights=is_weight)
            self._facts[storage] = fact
        return fact

    def total(self, value: Tensor | float) -> float | None:
        """Return the magnitude of the sum of a tensor's values, or None if it has none."""
        if not isinstance(value, Tensor):
            return value
        if not self.of(value).has_values:
            return None
        return abs(value.sum().item())

    def was_used(self, tensor: Tensor) -> bool:
        return twin_of(tensor).untyped_storage() in self._facts

    def dependence(self, tensor: Tensor) -> Dependence:
        contents = self.of(tensor).contents
        if not tensor.numel():
            return None
        if isinstance(contents, Pattern):
            return read(contents, twin_of(tensor))
        return contents

    def write(self, tensor: Tensor, dependence: Dependence) -> None:
        """Record that the elements of `tensor` now have this dependence."""
        fact = self.of(tensor)
        twin = twin_of(tensor)
        if twin.numel():
            fact.write(twin, dependence)

    def note_table(self, contents: int) -> None:
        self.tables.add(contents)

    def begin_pass(self, rows: Sequence[int]) -> None:
        self.rows = rows
        for fact in self._facts.values():
            fact.carry_over()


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

    constants: Constants = field(default_factory=lambda: defaultdict(set))
    draws: list[tuple[int, ...]] = field(default_factory=list)
    doubt: str | None = None
    varies: bool = False
    has_read_sizes: bool = False

    def note_numbers(self, numbers: Iterable[float], rows: Iterable[int]) -> None:
        self.note_constant(tuple(map(rounded, numbers)), rows)

    def note_constant(self, constant: Hashable, rows: Iterable[int]) -> None:
        self.constants[constant].update(rows)

    def note_draw(self, shape: Sequence[int]) -> None:
        self.draws.append(tuple(shape))

    def note_doubt(self, reason: str) -> None:
        self.doubt = reason

    def note_use_of_values(self) -> None:
        self.varies = True

    def note_size_from_values(self) -> None:
        self.has_read_sizes = True

    @contextmanager
    def constants_into(self, constants: Constants) -> Iterator[None]:
        """Note constants there instead, inside the context."""
        before = self.constants
        self.constants = constants
        try:
            yield
        finally:
            self.constants = before


def rounded(number: float) -> float | None:
    """Drop the digits that depend on the order of a sum. Return None for NaN and infinity."""
    if not math.isfinite(number):
        return None
    return float(f"{number:.5g}")
