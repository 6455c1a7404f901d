"""A native model in fp32, sized for beam search."""

import numpy as np
import torch
from numpy.typing import NDArray

from scrimp.checkpoint._saving import load
from scrimp.memory._devices import Device
from scrimp.memory._sizes import Size, budget_bytes, budget_too_small
from scrimp.memory._torch_build import build_advice
from scrimp.models._architectures import build_model, footprint_of, start_decoding
from scrimp.ops._compute import Compute
from scrimp.planner._plan import Plan
from scrimp.planner._planner import plan_search
from scrimp.search._forcing import token_scores
from scrimp.search._settings import SearchSettings
from scrimp.text._sources import Direction
from scrimp.text._tokenizer import Ids
from scrimp.text._vocabulary import Vocabulary
from scrimp.translation.backends.native._backend import NativeBackend
from scrimp.translation.backends.native._calibration import calibrate
from scrimp.translation.config._directions import pick_direction
from scrimp.translation.config._resolve import ResolvedRun
from scrimp.translation.run._folder import FOREIGN_FILE, RunFolder


class NativeInference(NativeBackend):
    """The `Inference` for scrimp's own architectures. It checks the budget before allocating."""

    def __init__(
        self,
        run: ResolvedRun,
        folder: RunFolder,
        device: Device,
        memory: Size | None,
        settings: SearchSettings,
        text_bytes: int,
    ) -> None:
        self.directions = run.objectives.directions
        self.length_ratio, self.takes_paragraphs = folder.text_statistics()
        self._machine = calibrate(run.config, device, torch.float32, training=False)
        self._budget, self._limits = budget_bytes(memory, device.available_bytes), run.limits
        vocabulary = Vocabulary(Vocabulary.read_model(folder.vocab), run.config.tokens)
        spec = run.spec(len(vocabulary))
        self._footprint = footprint_of(spec, torch.float32)
        plan = self._plan(settings, text_bytes)
        model = build_model(spec, device.torch, torch.float32, trainable=False)
        super().__init__(model, plan, vocabulary, run.limits, device)
        load(folder.model, self.weights(), self.ranks, FOREIGN_FILE)

    def direction(
        self, source: str | None, target: str | None, names: tuple[str, str]
    ) -> Direction:
        return pick_direction(self.directions, source, target, names)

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

    def _plan(self, settings: SearchSettings, text_bytes: int) -> Plan:
        beam, budget = settings.beam, self._budget
        plan = plan_search(self._footprint, self._machine, budget, self._limits, beam, text_bytes)
        if not plan.fits:
            flags = "--n-best or --beam" if settings.n_best > 1 else "--beam"
            hints = [f"A smaller {flags} needs less."] * (beam > 1)
            hints += build_advice(on_host=self._machine.is_host)
            subject = f"Translating with a beam of {beam}"
            raise budget_too_small(subject, plan.minimum_bytes, budget, *hints, flag=True)
        return plan
