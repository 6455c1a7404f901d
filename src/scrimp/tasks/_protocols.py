"""What `train` asks of each task, before and after torch is imported."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from scrimp.runs._folder import RunFolder
from scrimp.runs._progress import Progress
from scrimp.settings._config import TrainConfig
from scrimp.settings._resolve import ResolvedRun

if TYPE_CHECKING:
    from scrimp.distributed._group import Ranks
    from scrimp.memory._devices import Device
    from scrimp.runs._protocols import Learner, Task


class Prepared(NamedTuple):
    """A run that fits, and is ready for the loop. `facts` go into its "start" event."""

    run: ResolvedRun
    task: Task[Any]
    learner: Learner[Any]
    progress: Progress
    facts: dict[str, Any]


class Session(Protocol):
    """A task's module that imports torch. Only rank 0 has the task's `opening`."""

    def plan(
        self, config: TrainConfig, opening: Any, device: Device, ranks: Ranks
    ) -> dict[str, Any]:
        """Return the summary that `scrimp plan --json` prints."""

    def prepare(
        self, config: TrainConfig, opening: Any, folder: RunFolder, device: Device, ranks: Ranks
    ) -> Prepared:
        """Check that the run fits, begin its folder, and build its task and its model."""
