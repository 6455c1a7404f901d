"""Finding where each call of dropout has its rows, so that real passes can key its masks."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from scrimp.ops._dropout import drawn_number
from scrimp.train_step.interception._keyed_dropout import RowDropout
from scrimp.train_step.interception._layouts import ROWS_FIRST, Layout, Layouts, site_of
from scrimp.train_step.tracing._dependence import Along
from scrimp.train_step.tracing._facts import Facts
from scrimp.train_step.tracing._ghosts import ghost_like


class DropoutSites(RowDropout):
    """The dropout of a trace. It checks the `known` layouts, or finds them if there are none.

    Attributes:
        found: The layout at each site.
        obstacle: Why a split would change some mask, if it would.
    """

    def __init__(
        self, key: tuple[int, ...], rows: Sequence[int], known: Layouts | None, facts: Facts
    ) -> None:
        super().__init__(key, rows)
        self._known = known
        self._facts = facts
        self.found: dict[Hashable, Layout] = {}
        self.obstacle: str | None = None

    def layout_of(self, x: Tensor) -> Layout:
        site = site_of(x)
        actual = self._actual_layout(x)
        used = self.found.setdefault(site, actual or ROWS_FIRST)
        if self._known is not None:
            used = self._known.get(site, ROWS_FIRST)
        count = len(self.rows)
        runs = used.runs(x.shape, count)
        keys_the_right_rows = actual is not None and runs == actual.runs(x.shape, count)
        if not keys_the_right_rows:
            self.obstacle = "its dropout gets the rows in an order that depends on the batch"
        return used

    def _mask(self, x: Tensor, rate: float, layout: Layout) -> Any:
        drawn_number()  # so that later draws are those of a real pass
        return _GhostMask()

    def _actual_layout(self, x: Tensor) -> Layout | None:
        """Return where `x` has its rows, or None if no layout describes that."""
        found = self._facts.dependence(x)
        if found is None:
            return self._layout_from_shape(x)
        if not isinstance(found, Along):
            return ROWS_FIRST  # the rows have met already
        if found.dim is None:
            return None
        return self._layout_from_labels(found)

    def _layout_from_shape(self, x: Tensor) -> Layout:
        """A weight that is expanded to the batch has no rows in it yet, but has room for them."""
        count = len(self.rows)
        leading_sizes = x.shape[: min(2, x.dim() - 1)]
        if count in leading_sizes:
            return Layout(x.shape.index(count))
        has_heads_of_rows = x.dim() > 2 and len(x) % count == 0
        return ROWS_FIRST if has_heads_of_rows else Layout(None)

    def _layout_from_labels(self, along: Along) -> Layout | None:
        """The labels have to run through the rows in order, once or several times."""
        count = len(self.rows)
        stretches = 1 + int(np.count_nonzero(np.diff(along.labels)))
        rounds = max(1, stretches // count)
        width = len(along.labels) // (rounds * count)
        in_order = np.tile(self.rows.repeat(width), rounds)
        if not np.array_equal(along.labels, in_order):
            return None
        is_innermost = rounds > 1 and width * along.repeat == 1
        if is_innermost:
            return Layout(along.dim, rounds=None)
        return Layout(along.dim, rounds)


class _GhostMask:
    def like(self, x: Tensor) -> Tensor:
        return ghost_like(x, x.device)
