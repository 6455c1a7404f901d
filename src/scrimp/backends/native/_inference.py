"""A native model, sized for beam search: in compiled code if it can be, or else on torch."""

import logging
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from scrimp.backends._inputs import TextStatistics
from scrimp.backends._protocols import Inference
from scrimp.backends.native._backend import NativeBackend
from scrimp.backends.native._calibration import calibrate, calibrate_compiled_search
from scrimp.checkpoint._saving import load
from scrimp.checkpoint._tensor_file import TensorReader
from scrimp.distributed._group import ALONE
from scrimp.memory._arena import Arena
from scrimp.memory._devices import Device
from scrimp.memory._sizes import Size, budget_bytes, budget_too_small
from scrimp.memory._torch_build import build_advice
from scrimp.memory._workspace import workspace
from scrimp.models._architectures import build_model, footprint_of, start_decoding
from scrimp.models.transformer._compiled_search import (
    WORKER_ROWS,
    CompiledFootprint,
    CompiledTransformer,
)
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
    is_compiled = run.config.arch == "transformer" and usable_kernels(device.torch)[0] != TORCH
    kind = CompiledInference if is_compiled else TorchInference
    return kind(run, folder, device, memory, settings, text_bytes, precision)


class _Planning:
    """What both kinds know of a run before they load its weights."""

    _footprint: Footprint
    _machine: Machine
    _rows: int | None = None  # hypotheses that are worth searching at once

    def _open(
        self, run: ResolvedRun, folder: RunFolder, device: Device, memory: Size | None
    ) -> Vocabulary:
        self.directions, self.limits = run.objectives.directions, run.limits
        self.length_ratio, self.takes_paragraphs = TextStatistics.of(folder)
        self._budget = budget_bytes(memory, device.available_bytes)
        return Vocabulary(Vocabulary.read_model(folder.vocab), run.text.tokens)

    def direction(
        self, source: str | None, target: str | None, names: tuple[str, str]
    ) -> Direction:
        return pick_direction(self.directions, source, target, names)

    def _plan(self, settings: SearchSettings, text_bytes: int) -> Plan:
        beam, budget, machine = settings.beam, self._budget, self._machine
        sizes = self.limits, beam, text_bytes, self._rows
        if not (plan := plan_search(self._footprint, machine, budget, *sizes)).fits:
            flags = "--n-best or --beam" if settings.n_best > 1 else "--beam"
            hints = [f"A smaller {flags} needs less."] * (beam > 1)
            hints += build_advice(on_host=machine.is_host)
            subject = f"Translating with a beam of {beam}"
            raise budget_too_small(subject, plan.minimum_bytes, budget, *hints, flag=True)
        return plan


class CompiledInference(_Planning):
    """The `Inference` for a Transformer on a CPU that has the compiled kernels."""

    ranks = ALONE

    def __init__(
        self,
        run: ResolvedRun,
        folder: RunFolder,
        device: Device,
        memory: Size | None,
        settings: SearchSettings,
        text_bytes: int,
        precision: Precision,
    ) -> None:
        self.device, self._precision = device, precision
        self.tokenizer = self._open(run, folder, device, memory)
        spec, kernels = run.spec(len(self.tokenizer)), usable_kernels(device.torch)[0]
        assert isinstance(spec, TransformerSpec)
        self._machine = calibrate_compiled_search(device, kernels, precision)
        self._footprint = footprint = CompiledFootprint(spec, 4, precision=precision)
        self._rows = WORKER_ROWS * self._machine.threads
        self.plan = self._plan(settings, text_bytes)
        layout = {name: ("F32", shape) for name, shape in spec.shapes.items()}
        reader = TensorReader(folder.model, layout, FOREIGN_FILE, whole=True)
        self._model = CompiledTransformer(
            footprint, kernels, lambda buffer: reader.fill(buffer.numpy().view(np.uint8).ravel())
        )
        device.release_cached()

    def make_room(self, settings: SearchSettings, text_bytes: int) -> None:
        self.plan = self._plan(settings, text_bytes)
        if (scratch := workspace()).nbytes > self.plan.workspace_bytes:
            scratch.release()

    def search(
        self,
        sources: list[Ids],
        direction: Direction,
        limits: list[int],
        settings: SearchSettings,
        banned: ArrayLike,
    ) -> list[list[Scored]]:
        search = direction, limits[::-1], settings, self.tokenizer.end, banned
        with workspace().borrow(self.plan.workspace_bytes) as scratch:
            return self._model.search(sources[::-1], *search, scratch)[::-1]

    def token_scores(
        self, sources: list[Ids], targets: list[list[int]], direction: Direction
    ) -> list[NDArray[np.float32]]:
        with workspace().borrow(self.plan.workspace_bytes) as scratch:
            return self._model.token_scores(
                sources, direction, targets, self.tokenizer.end, scratch
            )

    def memory(self) -> MemoryReport:
        plan = self.plan
        parts = {name: [nbytes, nbytes] for name, nbytes in plan.parts.items()}
        model = plan.footprint.parameters, self._precision, False
        return MemoryReport(plan.budget_bytes, plan.predicted_peak_bytes, parts, *model)


class TorchInference(_Planning, NativeBackend):
    """The `Inference` for all of scrimp's own architectures, on any device."""

    def __init__(
        self,
        run: ResolvedRun,
        folder: RunFolder,
        device: Device,
        memory: Size | None,
        settings: SearchSettings,
        text_bytes: int,
        precision: Precision,
    ) -> None:
        vocabulary = self._open(run, folder, device, memory)
        dtype = torch.bfloat16 if precision == "bf16" else torch.float32
        self._machine = calibrate(run.config, device, dtype, training=False)
        spec, self._is_int8 = run.spec(len(vocabulary)), precision == "int8"
        self._footprint = footprint_of(spec, dtype)
        plan = self._plan(settings, text_bytes)
        model = build_model(spec, device.torch, dtype, trainable=False)
        super().__init__(model, plan, vocabulary, run.limits, device)
        load(folder.model, self.weights(), self.ranks, FOREIGN_FILE)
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
        model, steps = self._toward(direction), list(map(len, targets))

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
