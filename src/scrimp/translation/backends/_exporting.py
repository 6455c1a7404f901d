"""What the backends' exports share. This does not import torch."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scrimp.errors import InputError
from scrimp.memory import _host
from scrimp.memory._sizes import MIB, Size, budget_bytes, budget_too_small, check_size
from scrimp.memory._torch_build import exit_bytes
from scrimp.planner._estimates import stable_estimate
from scrimp.translation.run._pretrained import MARK
from scrimp.utils._files import PARTIAL_SUFFIX, writing_to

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

    def refuse_other_files(self, names: list[str]) -> None:
        """Refuse to overwrite files that are not from an earlier export."""
        out = self.out
        with suppress(OSError, ValueError, TypeError):
            is_run = (out / "config.toml").exists() and (out / "checkpoints").exists()
            if MARK in json.loads((out / "config.json").read_bytes()) and not is_run:
                return
        for path in (out / name for name in names):
            if path.exists() or (out.exists() and not out.is_dir()):
                raise InputError(
                    f"{path if path.exists() else out} is not from scrimp export, which would "
                    "write there. Give another --out."
                )

    @contextmanager
    def staging(self) -> Iterator[Path]:
        """Yield a folder whose files move to `out` when all are written, the mark first."""
        with writing_to(self.out):
            self.out.mkdir(parents=True, exist_ok=True)
            with TemporaryDirectory(PARTIAL_SUFFIX, ".", self.out) as staging:
                yield Path(staging)
                for path in sorted(Path(staging).iterdir(), key=lambda p: p.name != "config.json"):
                    path.replace(self.out / path.name)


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
