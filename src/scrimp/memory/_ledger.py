"""The account of a memory budget: what is held, what is left, and the least that would do.

Every plan is drawn up in a `Ledger`, whether its costs come from formulas or from probes. This
module does not import torch.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from scrimp.errors import BudgetTooSmall
from scrimp.memory._estimates import stable_estimate
from scrimp.memory._profiles import HOST, DeviceProfile
from scrimp.memory._sizes import MIB, budget_too_small, round_up, where_it_goes


@dataclass(frozen=True)
class Ledger:
    """A budget on one device, and the claims on it. Adding a claim returns a new ledger."""

    budget: int
    profile: DeviceProfile
    parts: Mapping[str, int] = field(default_factory=dict)  # held all at once, by name
    other_peak: int = 0  # the highest of the phases that come before or after the parts are held
    unit: int = 1  # the minimum is a multiple of this

    def adding(self, parts: Mapping[str, int]) -> "Ledger":
        """Add bytes to the named parts. A new name goes last."""
        sums = dict(self.parts)
        for name, nbytes in parts.items():
            sums[name] = sums.get(name, 0) + nbytes
        return replace(self, parts=sums)

    def adding_on_host(self, parts: Mapping[str, int]) -> "Ledger":
        """Add parts that lie in host memory, which a GPU's budget does not count."""
        if self.profile.is_host:
            return self.adding(parts)
        return self

    def with_reserve(self, name: str = "reserve") -> "Ledger":
        """Add the room for allocations that no formula or probe sees."""
        return self.adding({name: self.profile.reserve_bytes})

    def with_other_peaks(self, *peaks: int) -> "Ledger":
        """Note the host's peaks in other phases, such as loading. They do not add to the parts."""
        if self.profile.is_host:
            return replace(self, other_peak=max([self.other_peak, *peaks]))
        return self

    @property
    def total(self) -> int:
        return sum(self.parts.values())

    @property
    def room(self) -> int:
        """What the parts leave of the budget. It is negative if they are over it."""
        return self.budget - self.total

    @property
    def peak(self) -> int:
        return max(self.total, self.other_peak)

    @property
    def minimum(self) -> int:
        """The smallest budget in which these claims fit."""
        return round_up(self.peak, self.unit)

    @property
    def fits(self) -> bool:
        return self.minimum <= self.budget

    def breakdown(self) -> dict[str, int]:
        """Return parts that sum to the peak. "start-up" is the excess of a higher phase."""
        parts = dict(self.parts)
        if self.other_peak > self.total:
            parts["start-up"] = self.other_peak - self.total
        return parts

    def where_it_goes(self) -> str:
        """Return the breakdown as a line for a refusal."""
        return where_it_goes(self.breakdown())

    def refusal(
        self, subject: str, *details: str, margin: int = 0, flag: bool = False
    ) -> BudgetTooSmall:
        """Return the error that states the minimum, with each of `details` on a line of its own.

        `margin` is for a minimum that rests on a measurement, which a retry may not repeat exactly.
        With `flag`, the advice names `--memory` instead of `memory=`.
        """
        minimum = self.minimum
        if margin:
            minimum = round_up(minimum + margin, MIB)
        return budget_too_small(subject, minimum, self.budget, *details, flag=flag)


def runtime_estimate(
    name: str,
    measured: int,
    profile: DeviceProfile,
    earlier: int | None = None,
    *,
    for_later: bool = False,
) -> int:
    """Return the "runtime" part for a process that holds `measured` bytes besides its model.

    Processes that do the same work share a `name`. The other arguments are `stable_estimate`'s.
    """
    return stable_estimate(name, measured, profile.runtime_step, earlier, for_later=for_later)


def start_up_estimate(name: str, measured_peak: int) -> int:
    """Return a stable figure for a peak that the host has already passed, or 0 if it had none."""
    if not measured_peak:
        return 0
    return stable_estimate(name, measured_peak, HOST.start_up_step)
