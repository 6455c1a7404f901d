"""Where a batch's rows are in the tensor that a call of dropout gets."""

import math
import sys
from collections.abc import Hashable, Mapping, Sequence
from types import FrameType
from typing import NamedTuple

from torch import Tensor

# Modules that lie between the code that asks for dropout and `site_of`.
_PASSING_ON = (
    "scrimp.",
    "torch.overrides",
    "torch.nn.functional",
    "torch.autograd",
    "torch._tensor",
)


class Layout(NamedTuple):
    """The dimension that holds the rows, and how many times it runs through all of them."""

    dim: int | None = 0  # None for a tensor that all rows share, such as a weight
    rounds: int | None = 1  # None for as many as it has room for, as (time × rows) does

    def runs(self, shape: Sequence[int], rows: int) -> int | None:
        """Return how often an array's elements run through the rows, or None if they cannot."""
        if self.dim is None:
            return 0
        if self.dim >= len(shape):
            return None
        size = shape[self.dim]
        rounds = self.rounds or max(1, size // rows)
        if size % (rounds * rows):
            return None
        return math.prod(shape[: self.dim]) * rounds


ROWS_FIRST = Layout()
Layouts = Mapping[Hashable, Layout]  # by the site; one that is left out has its rows first


def site_of(x: Tensor) -> Hashable:
    """Return what identifies the running call of dropout, in any pass and any recomputation."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_PASSING_ON):
        frame = frame.f_back
    module = frame.f_locals.get("self")  # all instances of `nn.Dropout` run the same line
    return frame.f_code, frame.f_lineno, id(module), x.dim()
