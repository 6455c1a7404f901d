"""What `scrimp.train` returns."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class TrainResult:
    """The outcome of a training run.

    Attributes:
        folder: The run folder.
        steps: The number of updates, over all resumes.
        stopped_by: The limit that was reached: "steps", "epochs", "minutes" or "patience".
        best: The `step`, `loss` and, for pairs, `bleu` of the best validation, or None if there
            was none. It also has `on_seen_text` if the model trained on text that was scored,
            and the `p_value` of its difference from `start`.
        peak_bytes: The peak memory of the process on its device.
        budget_bytes: The memory budget.
        start: The same scores of a Hugging Face model before the first update, or else None.
    """

    folder: Path
    steps: int
    stopped_by: str
    best: dict[str, Any] | None
    peak_bytes: int
    budget_bytes: int
    start: dict[str, Any] | None = None
