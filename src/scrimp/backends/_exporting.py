"""What the backends' exports share. This does not import torch."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scrimp.errors import InputError
from scrimp.memory import _host
from scrimp.memory._ledger import Ledger, runtime_estimate, start_up_estimate
from scrimp.memory._profiles import HOST
from scrimp.memory._sizes import Size, budget_bytes, check_size
from scrimp.memory._torch_build import exit_bytes

BARE_MODEL = (
    "CTranslate2 runs the bare model, which may drop sentences and garble tags, placeholders and "
    "numbers. --format packed keeps scrimp's care for them."
)
NEVER = -1e4  # the logit bias of banned tokens; within the range of fp16
# Without VNNI, x86 adds two products of a weight and an activation (0 to 255) in 16 signed bits.
# 2 × 255 × 64 is the most that fits, and larger weights make the sum saturate.
_LARGEST_INT8 = 64
_SMALLEST_WEIGHT = 1e-20  # keeps the scale of a row of zeros finite


@dataclass(frozen=True)
class ExportRequest:
    """The flags of `scrimp export`."""

    out: Path
    format: str | None  # None is the usual one for the model
    int8: bool
    source: str | None = None
    target: str | None = None
    memory: Size | None = None
    precision: str | None = None

    def __post_init__(self) -> None:
        if self.memory is not None:
            check_size(self.memory)
        if self.int8 and self.format in ("huggingface", "peft"):
            raise InputError("--quantization is for --format ctranslate2, packed or gguf. Drop it.")

    def for_an_encoder_decoder(self, name: Path) -> "ExportRequest":
        if self.format in ("peft", "gguf") or self.precision:
            asked = "--precision" if self.precision else f"--format {self.format}"
            raise InputError(f"{asked} is for a language model, which {name} is not.")
        return replace(self, format=self.format or "ctranslate2")

    def require_room(self, nbytes: int, earlier_peak: int = 0) -> None:
        """Raise `BudgetTooSmall` unless the process can take `nbytes` more than it holds."""
        parts = {
            "runtime": runtime_estimate("export", _host.resident_bytes(), HOST),
            # The work is freed before the process grows to end.
            "working": max(nbytes, exit_bytes()),
            "reserve": HOST.export_margin,
        }
        start_up = start_up_estimate("export-start", earlier_peak)
        budget = budget_bytes(self.memory, _host.available_bytes)
        ledger = Ledger(budget, HOST, parts).with_other_peaks(start_up)
        if not ledger.fits:
            raise ledger.refusal("This export", flag=True)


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
    largest = np.abs(matrix).max(1).clip(min=_SMALLEST_WEIGHT)
    scales: NDArray[np.float32] = _LARGEST_INT8 / largest
    return scales


def in_int8(matrix: NDArray[np.float32]) -> NDArray[np.int8]:
    return np.asarray(np.rint(matrix * int8_scales(matrix)[:, None]), np.int8)
