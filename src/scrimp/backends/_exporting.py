"""What the backends' exports share. This does not import torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scrimp.errors import InputError
from scrimp.memory import _host
from scrimp.memory._sizes import MIB, Size, budget_bytes, budget_too_small, check_size
from scrimp.memory._torch_build import exit_bytes
from scrimp.planner._estimates import stable_estimate

NEVER = -1e4  # the logit bias of banned tokens; within the range of fp16
# Without VNNI, x86 adds two products of a weight and an activation (0 to 255) in 16 signed bits.
# 2 × 255 × 64 is the most that fits, and larger weights make the sum saturate.
_LARGEST_INT8 = 64
_RESERVE = 32 * MIB


@dataclass(frozen=True)
class ExportRequest:
    """The flags of `scrimp export`."""

    out: Path
    format: str
    int8: bool
    source: str | None = None
    target: str | None = None
    memory: Size | None = None

    def __post_init__(self) -> None:
        if self.memory is not None:
            check_size(self.memory)
        if self.int8 and self.format != "ctranslate2":
            raise InputError("--quantization is for --format ctranslate2. Drop it.")

    def require_room(self, nbytes: int, earlier_peak: int = 0) -> None:
        """Raise `BudgetTooSmall` unless the process can take `nbytes` more than it holds."""
        runtime = stable_estimate("export", _host.resident_bytes(), 16 * MIB)
        earlier_peak = earlier_peak and stable_estimate("export-start", earlier_peak, 32 * MIB)
        minimum = max(runtime + max(nbytes, exit_bytes()) + _RESERVE, earlier_peak)
        if minimum > (budget := budget_bytes(self.memory, _host.available_bytes)):
            raise budget_too_small("This export", minimum, budget, flag=True)


def ctranslate2_specs() -> Any:
    try:
        from ctranslate2 import specs
    except ImportError:
        raise InputError(
            "Exporting needs the ctranslate2 package. "
            "Install it, or scrimp's export extra: pip install ctranslate2"
        ) from None
    return specs


def int8_scales(matrix: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return the factor by which each row becomes 8-bit integers."""
    scales: NDArray[np.float32] = _LARGEST_INT8 / np.abs(matrix).max(1).clip(min=1e-20)
    return scales


def in_int8(matrix: NDArray[np.float32]) -> NDArray[np.int8]:
    return np.asarray(np.rint(matrix * int8_scales(matrix)[:, None]), np.int8)
