"""A native model in fp32, sized for beam search."""

import torch

from scrimp.checkpoint._saving import load
from scrimp.memory._devices import Device
from scrimp.memory._sizes import Size, budget_bytes, budget_too_small
from scrimp.memory._torch_build import build_advice
from scrimp.models._architectures import build_model, footprint_of
from scrimp.planner._plan import Plan
from scrimp.planner._planner import plan_search
from scrimp.search._settings import SearchSettings
from scrimp.text._sources import Direction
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
        self.directions, self.length_ratio = run.objectives.directions, folder.length_ratio()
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
