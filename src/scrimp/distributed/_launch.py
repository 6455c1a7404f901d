"""The environment that torchrun gives this process. It can be read before torch is imported."""

import os
from collections.abc import Callable
from dataclasses import dataclass

from scrimp.errors import InputError
from scrimp.memory._sizes import Size, budget_bytes


@dataclass(frozen=True)
class Launch:
    """This process's rank, and the number of ranks in all and on this machine."""

    rank: int = 0
    size: int = 1
    local_size: int = 1  # ranks on this machine

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0


def launch() -> Launch:
    """Read torchrun's environment variables. Without them, describe a single process."""
    if not {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        return Launch()
    words = [os.environ.get(name, "1") for name in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")]
    if all(word.isdecimal() for word in words):
        found = Launch(*map(int, words))
        if found.rank < found.size and found.local_size:
            return found
    raise InputError(
        f"RANK, WORLD_SIZE and LOCAL_WORLD_SIZE are {', '.join(words)}, which describes no rank. "
        "Start scrimp with torchrun, or unset them."
    )


def rank_budget(memory: Size | None, available: Callable[[], int], *, on_host: bool) -> int:
    """Return one rank's budget in bytes.

    The ranks of one machine divide its available host memory, but each rank has its own GPU.
    """
    if on_host:
        return budget_bytes(memory, lambda: available() // launch().local_size)
    return budget_bytes(memory, available)


def even_split(count: int, owners: int, multiple: int = 1) -> list[int]:
    """Split `count` into `owners` near-equal sizes, largest first, at multiples of `multiple`."""
    units = -(-count // multiple)
    each, extra = divmod(units, owners)
    bounds = [min(count, (i * each + min(i, extra)) * multiple) for i in range(owners + 1)]
    return [bounds[i + 1] - bounds[i] for i in range(owners)]
