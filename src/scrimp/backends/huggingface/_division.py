"""Dividing a budget, and the disk, for the fine-tuning of any model."""

import os
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from scrimp.backends.huggingface._footprint import Footprint
from scrimp.backends.huggingface._hub_model import HubModel
from scrimp.backends.huggingface._learner import Allowance
from scrimp.backends.huggingface._model import whole_load_bytes
from scrimp.backends.huggingface._tensors import is_adapter
from scrimp.distributed._group import Ranks
from scrimp.distributed._launch import launch
from scrimp.errors import ScrimpError
from scrimp.memory._devices import Device
from scrimp.memory._ledger import Ledger
from scrimp.memory._sizes import format_size, where_it_goes
from scrimp.memory._torch_build import build_advice
from scrimp.runs._folder import MOST_CHECKPOINTS, MOST_MODELS, RunFolder
from scrimp.runs._protocols import MemoryReport
from scrimp.train_step import Offloader

# Each micro-batch reads the offloaded weights again. So a tight budget gives one part in this many
# to the workspace, for fewer of them, before it keeps any large tensor.
_WORKSPACE_SHARE = 3
_CACHED_KERNELS = "16"  # oneDNN would otherwise keep a bf16 kernel for every shape that it meets


@dataclass(frozen=True)
class Division:
    """Where a run's budget goes.

    Attributes:
        leanest: The account of the least that would do.
        parts: Bytes that sum to the predicted peak, or to the minimum if that is more.
        in_memory_bytes: The least budget that offloads nothing.
        search_spare: The bytes that a search shares with the large weights, between updates.
    """

    footprint: Footprint
    leanest: Ledger
    parts: dict[str, int]
    in_memory_bytes: int
    search_spare: int
    can_offload: bool

    @property
    def minimum_bytes(self) -> int:
        return self.leanest.minimum

    @property
    def peak_bytes(self) -> int:
        return sum(self.parts.values())

    @property
    def offloaded_bytes(self) -> int:
        return sum(self.footprint.held(kind) - self.parts[kind] for kind in self.footprint.large)

    @property
    def kept_weight_bytes(self) -> int:
        """The bytes of large weights that stay in memory."""
        return self.parts["weights"] - self.footprint.small["weights"]

    def summary(self, precision: str) -> dict[str, Any]:
        """Return what `scrimp plan --json` says of memory."""
        return {
            "fits": self.leanest.fits,
            "budget_bytes": self.leanest.budget,
            "minimum_bytes": self.minimum_bytes,
            "in_memory_bytes": self.in_memory_bytes,
            "predicted_peak_bytes": self.peak_bytes,
            "parameters": self.footprint.parameters,
            "precision": precision,
            "streams": self.offloaded_bytes > 0,
            "no_streaming": None if self.can_offload else "that needs a folder on a disk",
            "parts": self.parts,
            "notes": build_advice(on_host=self.leanest.profile.is_host),
        }

    def refusal(self, *advice: str) -> ScrimpError:
        return self.leanest.refusal("This run", where_it_goes(self.parts), *advice, flag=True)

    def allowance(self, precision: str, search_bytes: int) -> Allowance:
        report = MemoryReport(
            budget_bytes=self.leanest.budget,
            predicted_peak_bytes=self.peak_bytes,
            parts={name: [nbytes, 0] for name, nbytes in self.parts.items()},
            parameters=self.footprint.parameters,
            precision=precision,
            offloads=self.offloaded_bytes > 0,
        )
        # The planner of each batch knows nothing of text, and so counts it as runtime.
        runtime = self.parts["runtime"] + self.parts.get("text", 0)
        return Allowance(report, runtime, search_bytes)

    @property
    def scratch_bytes(self) -> int:
        """The offloaded bytes that are written somewhere. A frozen base stays in its own files."""
        away = self.footprint.held("weights") - self.parts["weights"]
        return self.offloaded_bytes - min(away, self.footprint.unsaved_bytes)

    def save_bytes(self, checkpoints: int, models: int) -> int:
        model = self.footprint.held("weights") - self.footprint.unsaved_bytes
        checkpoint = model + self.footprint.held("optimizer")
        return checkpoints * checkpoint + models * model

    def disk_bytes(self, checkpoints: int = MOST_CHECKPOINTS, models: int = MOST_MODELS) -> int:
        nbytes = self.save_bytes(checkpoints, models)
        if self.leanest.profile.is_host:  # a GPU offloads to host memory first
            nbytes += self.scratch_bytes * launch().local_size
        return nbytes

    def require_disk(self, folder: RunFolder) -> None:
        """Refuse a disk with no room for the first save, and warn of one with less than all."""
        free = shutil.disk_usage(folder.path).free
        whole = self.disk_bytes() - folder.saved_bytes()
        first_save = self.disk_bytes(checkpoints=1, models=1)
        if free < min(whole, first_save):
            raise ScrimpError(
                f"This run takes up to {format_size(whole)} in {folder.path}, which has "
                f"{format_size(free)} free. Free some, or give another --out."
            )
        folder.warn_if_short_of(whole)


def divide(fixed: Ledger, footprint: Footprint, *, can_offload: bool) -> Division:
    """Divide what the `fixed` parts leave. They include the footprint's small tensors."""
    all_resident = footprint.large_bytes + footprint.resident_workspace
    least = footprint.least_workspace if can_offload else all_resident
    leanest = fixed.adding({"workspace": least})
    in_memory = max(leanest.minimum, fixed.total + all_resident)
    # A run takes no more than it can use, so that any larger budget gives the same plan.
    most_useful = fixed.total + footprint.large_bytes + footprint.most_workspace
    peak = max(leanest.minimum, min(fixed.budget, most_useful))
    # A plan that does not fit shows where the minimum would go.
    spare = peak - fixed.total if leanest.fits else least

    kept = _kept_bytes(footprint, spare, offloads=peak < in_memory)
    ledger = fixed.adding(kept).adding({"workspace": spare - sum(kept.values())})
    ledger = ledger.adding({"start-up": peak - ledger.total})
    search_spare = spare
    if not can_offload:  # the gradients and the state cannot make way for a search
        search_spare -= footprint.large_bytes - footprint.large["weights"]
    return Division(footprint, leanest, dict(ledger.parts), in_memory, search_spare, can_offload)


def _kept_bytes(footprint: Footprint, spare: int, *, offloads: bool) -> dict[str, int]:
    """Return how much of each kind of large tensor stays in `spare` bytes, beside a workspace."""
    workspace = max(footprint.least_workspace, spare // _WORKSPACE_SHARE)
    workspace = min(workspace, footprint.resident_workspace)  # one row with nothing offloaded
    left = spare - workspace
    if offloads:  # a workspace this small holds only streamed passes, so the plan must say so
        left = min(left, footprint.large_bytes - 1)
    left = max(0, left)
    kept = {}
    for kind, nbytes in footprint.large.items():
        kept[kind] = min(left, nbytes)
        left -= kept[kind]
    return kept


def prepare_precision(wanted: str, device: Device, ranks: Ranks) -> str:
    """Return the precision that `--precision` stands for, and limit what bf16 keeps."""
    # On a CPU, bf16 gains little for these models, and keeps a kernel for every shape.
    is_fast = all(ranks.gather(not device.is_host and device.has_fast_bf16()))
    precision = wanted
    if wanted == "auto":
        precision = "bf16" if is_fast else "fp32"
    if precision == "bf16":
        for name in "ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY":
            os.environ.setdefault(name, _CACHED_KERNELS)
    return precision


def allocate_weights(offloader: Offloader, room: int) -> None:
    """Give a skeleton's large weights their memory, up to `room` bytes of it in the budget.

    They move again once all is planned.
    """
    large = set(offloader.weights())
    can_offload = offloader.store.file is not None
    for name, weight in offloader.module.named_parameters():
        if weight in large and not is_adapter(name):
            room -= weight.nbytes
            offloaded = can_offload and room < 0
            weight.data = offloader.empty(weight.shape, weight.dtype, offloaded=offloaded)


def require_room_to_load(source: HubModel, scratch: Path | None, division: Division) -> None:
    """Refuse a budget that does not hold the files that cannot be mapped."""
    leanest = division.leanest
    whole = whole_load_bytes(source, scratch)
    if not whole or not leanest.profile.is_host:
        return
    loading = Ledger(leanest.budget, leanest.profile)
    loading = loading.adding({"runtime": division.parts["runtime"], "files": whole})
    if not scratch:  # the run's own copy of the weights has nowhere else to be
        loading = loading.adding({"weights": division.parts["weights"]})
    if not loading.fits:
        raise loading.refusal(f"Reading the weights of {source} whole", flag=True)


def weights_in_checkpoints(folder: RunFolder) -> list[str]:
    """Return the weights that a run's checkpoints have, which tells the ties between them."""
    for path in sorted(folder.checkpoints.glob("*.safetensors"), reverse=True):
        with suppress(OSError, SafetensorError), safe_open(path, "np") as file:
            return [name.removeprefix("weights/") for name in file.offset_keys()]
    return []
