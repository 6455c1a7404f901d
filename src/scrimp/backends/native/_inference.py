"""A native model, sized for beam search on torch's operators."""

import logging
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from scrimp.backends._inputs import TextStatistics
from scrimp.backends._search_refusal import search_refusal
from scrimp.backends.native._backend import NativeBackend
from scrimp.backends.native._calibration import calibrate
from scrimp.checkpoint._saving import load
from scrimp.memory._arena import Arena
from scrimp.memory._devices import Device
from scrimp.memory._sizes import Size, budget_bytes
from scrimp.models._architectures import build_model, footprint_of, start_decoding
from scrimp.ops._compute import Compute
from scrimp.ops._precision import Precision
from scrimp.planner._plan import Plan
from scrimp.planner._planner import plan_search
from scrimp.runs._folder import FOREIGN_FILE, RunFolder
from scrimp.search._forcing import token_scores
from scrimp.search._settings import SearchSettings
from scrimp.settings._directions import pick_direction
from scrimp.settings._resolve import ResolvedRun
from scrimp.text._sources import Direction
from scrimp.text._tokenizer import Ids
from scrimp.text._vocabulary import Vocabulary

_log = logging.getLogger("scrimp")


class TorchInference(NativeBackend):
    """The `Inference` for all of scrimp's own architectures, on any device."""

    def __init__(
        self,
        run: ResolvedRun,
        folder: RunFolder,
        device: Device,
        memory: Size | None,
        settings: SearchSettings,
        text_bytes: int,
        precision: Precision = "fp32",
    ) -> None:
        self.device = device
        self.directions = run.objectives.directions
        self.limits = run.limits
        self.length_ratio, self.takes_paragraphs = TextStatistics.of(folder)
        self._budget = budget_bytes(memory, device.available_bytes)
        vocabulary = Vocabulary(Vocabulary.read_model(folder.vocab), run.text.tokens)
        spec = run.spec(len(vocabulary))
        dtype = torch.bfloat16 if precision == "bf16" else torch.float32
        self._is_int8 = precision == "int8"
        self._machine = calibrate(run.config, device, dtype, training=False)
        self._footprint = footprint_of(spec, dtype)
        plan = self._plan(settings, text_bytes)

        model = build_model(spec, device.torch, dtype, trainable=False)
        super().__init__(model, plan, vocabulary, self.limits, device)
        load(folder.model, self.weights(), self.ranks, FOREIGN_FILE)
        model.weights.refresh_operands()
        if self._is_int8:
            model.weights.round_to_int8()
            _log.warning(
                "int8 saves time and memory only for a Transformer on a CPU with scrimp's compiled "
                "kernels. Here it only rounds as they do, so fp32 is the better choice."
            )

    def direction(
        self, source: str | None, target: str | None, names: tuple[str, str]
    ) -> Direction:
        return pick_direction(self.directions, source, target, names)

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

    def _plan(self, settings: SearchSettings, text_bytes: int) -> Plan:
        plan = plan_search(
            self._footprint, self._machine, self._budget, self.limits, settings.beam, text_bytes
        )
        if not plan.fits:
            raise search_refusal(plan.leanest, settings, on_host=self.device.is_host)
        return plan

    def _compute(self, arena: Arena) -> Compute:
        return replace(super()._compute(arena), int8=self._is_int8)
