"""Deciding which of a model's weights, gradients and optimizer states stay in memory."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from torch import Tensor

Kind = Literal["weights", "gradients", "optimizer"]
KINDS: tuple[Kind, ...] = "weights", "gradients", "optimizer"  # in the order that they are kept


class Item(NamedTuple):
    """One weight, or its gradient, or the optimizer's state for it."""

    kind: Kind
    weight: Tensor
    nbytes: int


@dataclass(frozen=True)
class Placement:
    """What is offloaded, and how much of the blocks' saved inputs is not."""

    offloaded: list[Item] = field(default_factory=list)
    kept_activation_bytes: int = 0
    offloaded_activation_bytes: int = 0
    steps_in_slices: bool = True  # which takes less memory even if nothing is offloaded

    def sizes(self) -> dict[str, int]:
        """Return the offloaded bytes of each kind that has any."""
        sizes: dict[str, int] = dict.fromkeys(KINDS, 0)
        for item in self.offloaded:
            sizes[item.kind] += item.nbytes
        found = {**sizes, "activations": self.offloaded_activation_bytes}
        return {kind: nbytes for kind, nbytes in found.items() if nbytes}

    def weights_of(self, kind: Kind) -> set[Tensor]:
        return {item.weight for item in self.offloaded if item.kind == kind}


def placed(
    items: list[Item],
    spare: int,
    activation_bytes: int = 0,
    may_stay: Callable[[Item], bool] = lambda _: True,
) -> Placement:
    """Fill `spare` bytes with saved activations, weights, gradients and state, in that order."""
    kept = max(0, min(spare, activation_bytes))
    spare -= kept
    offloaded: list[Item] = []
    for kind in KINDS:
        is_full = bool(offloaded)  # nothing takes the room that an earlier kind was short of
        for item in items:
            if item.kind != kind:
                continue
            if not is_full and item.nbytes <= spare and may_stay(item):
                spare -= item.nbytes
            else:
                offloaded.append(item)
    return Placement(offloaded, kept, activation_bytes - kept)
