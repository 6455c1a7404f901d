"""The loss weight of one objective, as a function of the update number."""

import math
from bisect import bisect_right
from dataclasses import dataclass
from itertools import pairwise


@dataclass(frozen=True)
class LossWeight:
    """A weight that is linear between its points, and constant outside them."""

    points: tuple[tuple[int, float], ...]  # (update number, weight) pairs

    @staticmethod
    def parse(text: str) -> "LossWeight":
        """Parse text like `0.5` or `0:1,1000:0.1`. Raise `ValueError` for anything else."""
        listed = text if ":" in text else f"0:{text}"
        parts = (part.split(":") for part in listed.split(","))
        points = tuple((int(step), float(weight)) for step, weight in parts)
        rising = all(a[0] < b[0] for a, b in pairwise(points))
        in_range = all(step >= 0 and 0 <= weight < math.inf for step, weight in points)
        if not (rising and in_range):
            raise ValueError(text)
        return LossWeight(points)

    def __str__(self) -> str:
        points = [f"{step}:{weight!r}".removesuffix(".0") for step, weight in self.points]
        if len(points) == 1:
            return points[0].partition(":")[2]
        return ",".join(points)

    @property
    def is_zero(self) -> bool:
        return not any(weight for _, weight in self.points)

    def is_zero_until(self, last: int) -> bool:
        """Return whether the weight is zero at every update from 1 to `last`."""
        corners = (step for step, _ in self.points if 1 < step < last)
        return not any(map(self.at, (1, *corners, last)))

    def at(self, step: int) -> float:
        """Return the weight at update `step`."""
        after = bisect_right(self.points, (step, math.inf))
        if after in (0, len(self.points)):
            return self.points[max(0, after - 1)][1]
        (start, first), (end, last) = self.points[after - 1 : after + 1]
        return first + (last - first) * ((step - start) / (end - start))
