"""Planning a fine-tuning run from its model's config, and then loading that model."""

import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from scrimp.backends._inputs import Inputs, Lexicons
from scrimp.backends.huggingface._footprint import Footprint, measured
from scrimp.backends.huggingface._layers import Network
from scrimp.backends.huggingface._model import (
    add_lora,
    config_of,
    loaded,
    scratch_folder,
    skeleton,
    ties_of,
    whole_load_bytes,
)
from scrimp.backends.huggingface._starting import Start
from scrimp.backends.huggingface._tensors import copy_weights, is_adapter
from scrimp.backends.huggingface._ties import HEAD, is_head_tied
from scrimp.backends.huggingface._trainer import Allowance, PretrainedTrainer
from scrimp.backends.huggingface.tokenizing._tokenizer import (
    PretrainedTokenizer,
    limits_of,
)
from scrimp.distributed._group import Ranks
from scrimp.distributed._launch import launch, rank_budget
from scrimp.errors import ScrimpError
from scrimp.memory._devices import Device
from scrimp.memory._host import peak_resident_bytes
from scrimp.memory._sizes import KIB, MIB, budget_too_small, format_size, where_it_goes
from scrimp.memory._torch_build import build_advice, exit_bytes
from scrimp.memory.storage._scratch_file import ScratchFile
from scrimp.memory.storage._store import Store
from scrimp.planner._estimates import stable_estimate
from scrimp.runs._folder import MOST_CHECKPOINTS, MOST_MODELS, RunFolder
from scrimp.runs._protocols import MemoryReport
from scrimp.settings._advice import Advice, advice_lines, as_flags
from scrimp.settings._resolve import ResolvedRun
from scrimp.text._metrics import metric_bytes
from scrimp.train_step.offloading._offloader import Offloader
from scrimp.train_step.saving._pretrained import move_resident

_log = logging.getLogger("scrimp")
_STEP = 16 * MIB
_TOKEN_BYTES = 3 * KIB // 2  # in a tokenizer, for a plan that has none to measure
_ADVISED_RANK = 16


class _Plan(NamedTuple):
    footprint: Footprint
    parts: dict[str, int]  # which sum to the predicted peak, or to the minimum if that is more
    minimum_bytes: int
    in_memory_bytes: int
    search_bytes: int

    @property
    def offloaded_bytes(self) -> int:
        return sum(self.footprint.held(kind) - self.parts[kind] for kind in self.footprint.large)


class PretrainedPlanner:
    """The `Planner` for a Hugging Face model. It fetches weights only in `build`."""

    def __init__(
        self,
        run: ResolvedRun,
        inputs: Inputs,
        device: Device,
        ranks: Ranks,
        earlier_runtime: int | None = None,
        *,
        for_later: bool = False,
    ) -> None:
        config, before = run.config, peak_resident_bytes()
        self._run, self._inputs, self._device, self._ranks = run, inputs, device, ranks
        self._budget = rank_budget(config.memory, device.available_bytes, on_host=device.is_host)
        self._earlier_runtime, self._for_later = earlier_runtime, for_later
        self._folder = RunFolder(Path(config.out or "."))
        self._scratch = scratch_folder(self._folder.path)
        # On a CPU, bf16 gains little for these models, and keeps a kernel for every shape.
        is_fast = all(ranks.gather(not device.is_host and device.has_fast_bf16()))
        self._precision = (
            config.precision if config.precision != "auto" else "bf16" if is_fast else "fp32"
        )
        if self._precision == "bf16":
            for name in "ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY":
                os.environ.setdefault(name, "16")
        resuming = earlier_runtime is not None
        self._start = Start(run, ranks, resuming=resuming, reads_text=bool(inputs.lines))
        peak = peak_resident_bytes()
        self._earlier_peak = peak > before and stable_estimate("tokenizer", peak, 2 * _STEP)
        with ranks.together():
            self._plan = self._planned(run)

    @property
    def tokenizer(self) -> PretrainedTokenizer:
        assert self._start.tokenizer is not None
        return self._start.tokenizer

    def summary(self) -> dict[str, Any]:
        plan, found = self._plan, list(self._advice())
        lowering = [advice for advice in found if advice.minimum_bytes < plan.minimum_bytes]
        return {
            "fits": plan.minimum_bytes <= self._budget,
            "budget_bytes": self._budget,
            "minimum_bytes": plan.minimum_bytes,
            "in_memory_bytes": plan.in_memory_bytes,
            "predicted_peak_bytes": sum(plan.parts.values()),
            "parameters": plan.footprint.parameters,
            "precision": self._precision,
            "streams": bool(plan.offloaded_bytes),
            "no_streaming": None if self._scratch else "that needs Linux and a folder on a disk",
            "parts": plan.parts,
            "notes": build_advice(on_host=self._device.is_host),
            "advice": [asdict(advice) for advice in lowering],
            "alternatives": [asdict(advice) for advice in found if advice not in lowering],
            "disk_bytes": self._disk_bytes(MOST_CHECKPOINTS, MOST_MODELS),
        }

    def require_fit(self) -> int:
        plan = self._plan
        if plan.minimum_bytes > self._budget:
            details = where_it_goes(plan.parts), *advice_lines(self.summary())
            raise budget_too_small(
                "This run", plan.minimum_bytes, self._budget, *details, flag=True
            )
        if self._ranks.is_rank_zero and self._earlier_runtime is None:
            self._check_disk()
        return plan.parts["runtime"]

    def build(self, lexicons: Lexicons, *, resuming: bool) -> PretrainedTrainer:
        plan, ranks, start, device = self._plan, self._ranks, self._start, self._device
        source, distinct = None, []
        with ranks.together():
            if start.source and resuming:
                distinct = self._saved_weights()
            elif start.source:
                source = self._loaded()
                distinct = list(ties_of(source).values())
        model = self._skeleton(self._run, ranks.broadcast(distinct))
        move_resident(model, device.torch)
        offloader = Offloader(
            model, Store(device, ScratchFile(self._scratch) if self._scratch else None)
        )
        with ranks.together():
            self._allocate(offloader, plan.parts["weights"] - plan.footprint.small["weights"])
        if not resuming:
            copy_weights(model, offloader.store, source, ranks)
            start.start_new_rows(model, offloader.store)
        del source
        peak, streams = sum(plan.parts.values()), bool(plan.offloaded_bytes)
        parts = {name: [nbytes, 0] for name, nbytes in plan.parts.items()}
        report = MemoryReport(
            self._budget, peak, parts, plan.footprint.parameters, self._precision, streams
        )
        unplanned = sum(plan.parts.get(name, 0) for name in ("runtime", "text"))
        allowance = Allowance(report, unplanned, plan.search_bytes)
        limits = limits_of(model.config, self._run.text.max_len, self._run.config.prefix)
        return PretrainedTrainer(
            self._run.update, offloader, self.tokenizer, limits, allowance, ranks
        )

    def _skeleton(self, run: ResolvedRun, distinct: list[str]) -> Any:
        config, start = run.config, self._start
        model = skeleton(
            config_of(start.config, start.name, run.update.dropout), start.name, distinct
        )
        if config.lora:
            add_lora(model, config.lora, config.seed % 2**62)
            network = Network.of(model)
            for table in network.encoder.embedding, network.decoder.embedding, network.head_weight:
                table.requires_grad_(bool(config.add_language))
        return model

    def _planned(self, run: ResolvedRun) -> _Plan:
        config, start, device, inputs = run.config, self._start, self._device, self._inputs
        # Where only the weights can tell, the plan leaves room for a head of its own.
        model = self._skeleton(run, [] if is_head_tied(start.config) else [HEAD])
        limits = limits_of(model.config, run.text.max_len, config.prefix)
        footprint = measured(model, run, limits, device, self._precision)
        device.release_cached()
        # The settings that advice varies change the runtime too. Under one name, pricing them
        # would replace the estimate behind the minimum that this plan states.
        variant = f"{config.max_len}{'-lora' * bool(config.lora)}"
        name = f"pretrained-train-{device.torch.type}-{config.threads}-{variant}"
        first_use, earlier = device.profile.first_use_bytes, self._earlier_runtime
        runtime = stable_estimate(
            name, device.held_bytes() + first_use, _STEP, earlier, for_later=self._for_later
        )
        parts = {"runtime": runtime, **footprint.small, "temporaries": device.profile.reserve_bytes}
        if device.is_host:
            text = inputs.reading_bytes + metric_bytes(inputs.longest_reference, chrf=False)
            text += len(run.objectives.all) * run.batch_size.host_bytes(inputs.lines)
            parts["text"] = text + (
                0 if start.tokenizer else _TOKEN_BYTES * model.config.vocab_size
            )

        fixed, large = sum(parts.values()), sum(footprint.large.values())
        least = footprint.least_workspace if self._scratch else large + footprint.resident_workspace
        ends = self._earlier_peak, runtime + max(exit_bytes(), inputs.building_bytes + 2 * _STEP)
        minimum = max(fixed + least, *ends) if device.is_host else fixed + least
        peak = max(minimum, min(self._budget, fixed + large + footprint.most_workspace))
        spare = peak - fixed if minimum <= self._budget else least
        in_memory = max(minimum, fixed + large + footprint.resident_workspace)
        search = footprint.search_room(
            device, spare - (0 if self._scratch else large - footprint.large["weights"])
        )
        wanted = min(footprint.resident_workspace, max(footprint.least_workspace, spare // 3))
        left = (
            max(0, spare - wanted) if peak >= in_memory else max(0, min(large - 1, spare - wanted))
        )
        for kind, nbytes in footprint.large.items():
            parts[kind] += min(left, nbytes)
            left -= min(left, nbytes)
        parts["workspace"] = fixed + spare - sum(parts.values())
        parts["start-up"] = peak - sum(parts.values())
        return _Plan(footprint, parts, minimum, in_memory, search)

    def _advice(self) -> Iterator[Advice]:
        config, plan = self._run.config, self._plan
        ideas = [{"max_len": max(1, self._run.text.max_len // 2)}]
        ideas += [{"lora": _ADVISED_RANK}] * (not config.lora and bool(find_spec("peft")))
        for changes in ideas if self._earlier_runtime is None else ():
            other = self._planned(self._run.changed(**changes))
            least, in_memory = other.minimum_bytes, other.in_memory_bytes
            if least < plan.minimum_bytes or (
                "lora" in changes and in_memory < plan.in_memory_bytes
            ):
                yield Advice(
                    as_flags(changes), self._ranks.size, least, in_memory, changes_model=True
                )

    def _disk_bytes(self, checkpoints: int, models: int) -> int:
        held = self._plan.footprint.held
        offloaded = self._plan.offloaded_bytes * launch().local_size * self._device.is_host
        return (
            offloaded
            + checkpoints * (held("weights") + held("optimizer"))
            + models * held("weights")
        )

    def _check_disk(self) -> None:
        folder = self._folder
        free = shutil.disk_usage(folder.path).free
        whole = self._disk_bytes(MOST_CHECKPOINTS, MOST_MODELS) - folder.saved_bytes()
        if free < min(whole, self._disk_bytes(1, 1)):
            raise ScrimpError(
                f"This run takes up to {format_size(whole)} in {folder.path}, which has "
                f"{format_size(free)} free. Free some, or give another --out."
            )
        folder.warn_if_short_of(whole)

    def _loaded(self) -> Any:
        source, plan = self._start.source, self._plan
        assert source is not None
        if (whole := whole_load_bytes(source, self._scratch)) and self._device.is_host:
            needed = plan.parts["runtime"] + whole + plan.parts["weights"]
            if (least := needed - plan.parts["weights"] * bool(self._scratch)) > self._budget:
                raise budget_too_small(
                    f"Reading the weights of {source} whole", least, self._budget, flag=True
                )
        return loaded(source, self._scratch)

    def _allocate(self, offloader: Offloader, room: int) -> None:
        """Give the model's large weights their memory. They move again once all is planned."""
        source, weights = self._start.source, set(offloader.weights())
        if (
            source
            and self._scratch
            and self._earlier_runtime is None
            and whole_load_bytes(source, self._scratch)
        ):
            room = 0
        for name, weight in offloader.module.named_parameters():
            if weight in weights and not is_adapter(name):
                room -= weight.nbytes
                weight.data = offloader.empty(
                    weight.shape, weight.dtype, offloaded=room < 0 and bool(self._scratch)
                )

    def _saved_weights(self) -> list[str]:
        """Return the weights that the checkpoints have, which tells the ties between them."""
        for path in sorted(self._folder.checkpoints.glob("*.safetensors"), reverse=True):
            with suppress(OSError, SafetensorError), safe_open(path, "np") as file:
                return [name.removeprefix("weights/") for name in file.offset_keys()]
        return []
