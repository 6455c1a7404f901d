"""The state that a resume needs besides tensors."""

from dataclasses import dataclass, field
from typing import Any

from scrimp.runs._record import Record

Scores = dict[str, Any]  # a validation's figures, as the log has them


@dataclass
class Progress:
    """A checkpoint stores these fields by name, so a new one needs a default.

    The data order, dropout and learning rate follow from `step`.
    """

    step: int = 0
    optimizer_steps: int = 0  # fewer than `step` once an update has been skipped
    skipped_in_a_row: int = 0
    seconds: float = 0.0
    validated_step: int = 0
    start: Scores | None = None  # before the first update, if known
    start_tallies: list[list[float]] = field(default_factory=list)  # to tell a gain from noise
    best: Scores | None = None  # with its "step"
    validations_without_gain: int = 0
    log_bytes: int = 0
    runtime_bytes: int | None = None  # so that the same budget gives the same plan again
    kernels: str = "torch"  # which a resume keeps, as others round differently
    fingerprints: dict[str, list[str]] = field(default_factory=dict)  # of the data, by flag
    made_with: Record = field(default_factory=dict)
    lexicons: dict[str, Any] = field(default_factory=dict)  # what the task works out only once
    # For the report: predicted and measured bytes, and outputs of the saved model.
    memory_parts: dict[str, list[int]] = field(default_factory=dict)
    samples: list[list[str]] = field(default_factory=list)
