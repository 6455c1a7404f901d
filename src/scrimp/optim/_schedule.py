"""The learning rate as a function of the update number alone."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Schedule:
    """A linear warm-up, inverse square root decay, and a linear cool-down to the last update."""

    peak: float
    warmup: int  # updates; 0 also turns the decay off
    cooldown: float  # a fraction of `total`
    total: int | None  # None if the run has no set length, and so no cool-down

    def rate(self, step: int) -> float:
        """Return the learning rate of update `step`, counted from 1."""
        rate = self.peak
        if self.warmup:
            rate *= min(step / self.warmup, math.sqrt(self.warmup / step))
        if self.total is not None:
            start = max(self.warmup, self.total - round(self.cooldown * self.total))
            if step > start:
                rate *= (self.total + 1 - step) / (self.total + 1 - start)
        return rate
