"""A native model, sized for beam search: in compiled code if it can be, or else on torch."""

import logging
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from scrimp.backends._inputs import TextStatistics
from scrimp.backends._protocols import Inference
from scrimp.backends._search_refusal import search_refusal
from scrimp.backends.native._backend import NativeBackend
from scrimp.backends.native._calibration import calibrate, calibrate_compiled_search
from scrimp.checkpoint._saving import load
from scrimp.checkpoint._tensor_file import TensorReader
from scrimp.distributed._group import ALONE
from scrimp.memory._arena import Arena
from scrimp.memory._devices import Device
from scrimp.memory._sizes import Size, budget_bytes
from scrimp.memory._workspace import workspace
from scrimp.models._architectures import build_model, footprint_of, start_decoding
from scrimp.models.transformer._compiled_model import can_search_compiled
from scrimp.models.transformer._compiled_search import WORKER_ROWS, Framing
from scrimp.models.transformer._packed_model import CompiledFootprint, CompiledTransformer
from scrimp.models.transformer._spec import TransformerSpec
from scrimp.ops._compute import Compute
from scrimp.ops._quantising import Precision
from scrimp.ops.compiled._library import TORCH, usable_kernels
from scrimp.planner._footprint import Footprint
from scrimp.planner._plan import Plan
from scrimp.planner._planner import Machine, plan_search
from scrimp.runs._folder import FOREIGN_FILE, RunFolder
from scrimp.runs._protocols import MemoryReport
from scrimp.search._beam_search import Scored
from scrimp.search._forcing import token_scores
from scrimp.search._settings import SearchSettings
from scrimp.settings._directions import pick_direction
from scrimp.settings._resolve import ResolvedRun
from scrimp.text._sources import Direction
from scrimp.text._tokenizer import Ids
from scrimp.text._vocabulary import Vocabulary

_log = logging.getLogger("scrimp")


def open_inference(
    run: ResolvedRun,
    folder: RunFolder,
    device: Device,
    memory: Size | None,
    settings: SearchSettings,
    text_bytes: int,
    precision: Precision = "fp32",
) -> Inference:
    """Load a run's model, after checking that it fits the budget."""
    saved = _SavedRun(run, folder, device, memory)
    spec = saved.spec
    if isinstance(spec, TransformerSpec) and can_search_compiled(spec.network):
        kernels = usable_kernels(device.torch)[0]
        if kernels != TORCH:
            return CompiledInference(saved, kernels, settings, text_bytes, precision)
    return TorchInference(saved, settings, text_bytes, precision)


class _SavedRun:
    """What is known of a run before its weights are loaded."""

    def __init__(
        self, run: ResolvedRun, folder: RunFolder, device: Device, memory: Size | None
    ) -> None:
        self.run = run
        self.folder = folder
        self.device = device
        self.statistics = TextStatistics.of(folder)
        self.budget = budget_bytes(memory, device.available_bytes)
        self.vocabulary = Vocabulary(Vocabulary.read_model(folder.vocab), run.text.tokens)
        self.spec = run.spec(len(self.vocabulary))


class _Planning:
    """How both kinds pick a direction and plan a search."""

    def __init__(
        self, saved: _SavedRun, footprint: Footprint, machine: Machine, rows: int | None = None
    ) -> None:
        """`rows` is the most hypotheses that are worth searching at once, if not the device's."""
        self.directions = saved.run.objectives.directions
        self.limits = saved.run.limits
        self.length_ratio, self.takes_paragraphs = saved.statistics
        self._budget = saved.budget
        self._is_on_host = saved.device.is_host
        self._footprint = footprint
        self._machine = machine
        self._rows = rows

    def direction(
        self, source: str | None, target: str | None, names: tuple[str, str]
    ) -> Direction:
        return pick_direction(self.directions, source, target, names)

    def _plan(self, settings: SearchSettings, text_bytes: int) -> Plan:
        plan = plan_search(
            self._footprint,
            self._machine,
            self._budget,
            self.limits,
            settings.beam,
            text_bytes,
            self._rows,
        )
        if not plan.fits:
            raise search_refusal(plan.leanest, settings, on_host=self._is_on_host)
        return plan


class CompiledInference(_Planning):
    """The `Inference` for a Transformer on a CPU that has the compiled kernels."""

    ranks = ALONE

    def __init__(
        self,
        saved: _SavedRun,
        kernels: str,
        settings: SearchSettings,
        text_bytes: int,
        precision: Precision,
    ) -> None:
        spec = saved.spec
        assert isinstance(spec, TransformerSpec)
        self.device = saved.device
        self.tokenizer = saved.vocabulary
        self._framing = Framing([self.tokenizer.end], self.tokenizer.end)
        self._precision = precision
        machine = calibrate_compiled_search(self.device, kernels, precision)
        footprint = CompiledFootprint(spec, torch.float32.itemsize, precision=precision)
        super().__init__(saved, footprint, machine, WORKER_ROWS * machine.threads)
        self.plan = self._plan(settings, text_bytes)

        layout = {name: ("F32", shape) for name, shape in spec.shapes.items()}
        reader = TensorReader(saved.folder.model, layout, FOREIGN_FILE, whole=True)
        self._model = CompiledTransformer(
            footprint, kernels, lambda buffer: reader.fill(buffer.numpy().view(np.uint8).ravel())
        )
        self.device.release_cached()

    def make_room(self, settings: SearchSettings, text_bytes: int) -> None:
        self.plan = self._plan(settings, text_bytes)
        scratch = workspace()
        if scratch.nbytes > self.plan.workspace_bytes:
            scratch.release()

    def search(
        self,
        sources: list[Ids],
        direction: Direction,
        limits: list[int],
        settings: SearchSettings,
        banned: ArrayLike,
    ) -> list[list[Scored]]:
        # The sources come shortest first, and the compiled search is fastest the other way round.
        model = self._model.toward(direction)
        framing = self._framing
        with workspace().borrow(self.plan.workspace_bytes) as scratch:
            found = model.search(sources[::-1], limits[::-1], settings, framing, banned, scratch)
        return found[::-1]

    def token_scores(
        self, sources: list[Ids], targets: list[list[int]], direction: Direction
    ) -> list[NDArray[np.float32]]:
        with workspace().borrow(self.plan.workspace_bytes) as scratch:
            model = self._model.toward(direction)
            return model.token_scores(sources, targets, self._framing, scratch)

    def memory(self) -> MemoryReport:
        plan = self.plan
        parts = {name: [nbytes, nbytes] for name, nbytes in plan.parts.items()}
        model = plan.footprint.parameters, self._precision, False
        return MemoryReport(plan.budget_bytes, plan.predicted_peak_bytes, parts, *model)


class TorchInference(_Planning, NativeBackend):
    """The `Inference` for all of scrimp's own architectures, on any device."""

    def __init__(
        self, saved: _SavedRun, settings: SearchSettings, text_bytes: int, precision: Precision
    ) -> None:
        device = saved.device
        dtype = torch.bfloat16 if precision == "bf16" else torch.float32
        self._is_int8 = precision == "int8"
        machine = calibrate(saved.run.config, device, dtype, training=False)
        _Planning.__init__(self, saved, footprint_of(saved.spec, dtype), machine)
        plan = self._plan(settings, text_bytes)

        model = build_model(saved.spec, device.torch, dtype, trainable=False)
        NativeBackend.__init__(self, model, plan, saved.vocabulary, self.limits, device)
        load(saved.folder.model, self.weights(), self.ranks, FOREIGN_FILE)
        model.weights.refresh_operands()
        if self._is_int8:
            model.weights.round_to_int8()
            _log.warning(
                "int8 saves time and memory only for a Transformer on a CPU with scrimp's compiled "
                "kernels. Here it only rounds as they do, so fp32 is the better choice."
            )

    def token_scores(
        self, sources: list[Ids], targets: list[list[int]], direction: Direction
    ) -> list[NDArray[np.float32]]:
        model = self._toward(direction)
        steps = list(map(len, targets))

        def attempt(compute: Compute) -> list[NDArray[np.float32]]:
            found = []
            for span in self.plan.split_for_search((list(map(len, sources)), steps), 1):
                with compute.arena.frame():
                    decoder = start_decoding(model, sources[span], 1, max(steps[span]), compute)
                    found += token_scores(
                        decoder, compute.arena, targets[span], [self.tokenizer.end]
                    )
            return found

        return self._run(attempt)

    def make_room(self, settings: SearchSettings, text_bytes: int) -> None:
        self.replan(self._plan(settings, text_bytes))

    def _compute(self, arena: Arena) -> Compute:
        return replace(super()._compute(arena), int8=self._is_int8)
