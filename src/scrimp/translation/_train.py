"""`scrimp.train`: the checks that need no torch, then the session."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from scrimp.errors import InputError
from scrimp.translation._config import TrainConfig, resolved
from scrimp.translation._inputs import check_same_data, check_same_settings, examine
from scrimp.translation._run_folder import Progress, RunFolder

if TYPE_CHECKING:
    from scrimp.translation._planning import TrainingPlanner


@dataclass(frozen=True)
class TrainResult:
    folder: Path
    steps: int
    stopped_by: str  # "steps", "epochs", "minutes" or "patience"
    best: dict[str, Any] | None  # the step, BLEU and loss of the best validation
    peak_bytes: int
    budget_bytes: int


def train(
    config: TrainConfig, *, on_event: Callable[[dict[str, Any]], None] | None = None
) -> TrainResult:
    """Train a model into `config.out`, or resume the run that is there.

    `on_event` gets a "start" event and then each event of `log.jsonl`. Ctrl-C and SIGTERM save the
    run and raise `KeyboardInterrupt`. The budget covers the whole process, so whatever the caller
    already holds comes out of it.
    """
    if not config.train or config.out is None:
        raise InputError("Training needs --train SOURCE TARGET and --out FOLDER.")
    if config.patience is not None and not config.valid:
        raise InputError("--patience counts validations, so it needs --valid SOURCE TARGET.")
    folder, config = RunFolder(Path(config.out)), resolved(config)
    with folder.claimed():
        progress = folder.find_progress()
        if progress:
            check_same_settings(config, folder)
        inputs = examine(config, folder.vocab if progress else None)
        if progress:
            check_same_data(config, inputs, progress, folder)
        progress = progress or Progress(fingerprints=inputs.fingerprints)

        from scrimp.translation._session import run_session  # torch comes after the vocabulary

        limit, peak, budget = run_session(config, inputs, folder, progress, on_event or _ignore)
    return TrainResult(folder.path, progress.step, limit, progress.best, peak, budget)


def plan(config: TrainConfig) -> TrainingPlanner:
    """What `train` would plan, found the same way. It needs no text and writes no run."""
    config = resolved(config)
    inputs = examine(config)

    from scrimp.translation._session import plan_session

    return plan_session(config, inputs)


def _ignore(event: dict[str, Any]) -> None:
    """The listener when there is none."""
