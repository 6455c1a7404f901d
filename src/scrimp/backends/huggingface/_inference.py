"""A pretrained model for translating, with as many of its weights in memory as fit."""

from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn

from scrimp.backends._search_refusal import search_refusal
from scrimp.backends.huggingface._converting import ConvertedLinear, convert
from scrimp.backends.huggingface._model import (
    loaded,
    scratch_folder,
    skeleton,
    whole_load_bytes,
)
from scrimp.backends.huggingface._modules import Parts, network_of
from scrimp.backends.huggingface._packing import PackedModel, with_ties
from scrimp.backends.huggingface._saved_model import SavedModel
from scrimp.backends.huggingface._searching import (
    least_room,
    room_for_search,
    score,
    search,
)
from scrimp.backends.huggingface.tokenizing._tokenizer import limits_of
from scrimp.distributed._group import ALONE
from scrimp.memory._devices import Device
from scrimp.memory._ledger import Ledger, runtime_estimate, start_up_estimate
from scrimp.memory._sizes import Size, budget_bytes
from scrimp.memory._torch_build import exit_bytes
from scrimp.memory.storage._store import Store
from scrimp.models._network import Network
from scrimp.models.transformer._compiled_model import can_search_compiled
from scrimp.ops._precision import Precision
from scrimp.ops.compiled._library import TORCH, usable_kernels
from scrimp.runs._folder import RunFolder
from scrimp.runs._protocols import MemoryReport
from scrimp.search._settings import Scored, SearchSettings
from scrimp.settings._resolve import ResolvedRun
from scrimp.text._sources import Direction
from scrimp.text._tokenizer import Ids
from scrimp.train_step import Offloader, move_resident, offloadable


class PretrainedInference(SavedModel):
    """The `Inference` for a Hugging Face model. It checks the budget before fetching weights.

    It uses the compiled search if all the weights fit, and otherwise streams some through torch.
    """

    ranks = ALONE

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
        self._precision = precision
        self._budget = budget_bytes(memory, device.available_bytes)
        super().__init__(run, folder)
        self.length_ratio, self.takes_paragraphs = self.statistics()
        self.limits = limits_of(self.tokenizer.config, run.text.max_len, self.tokenizer.prefix)

        scratch = scratch_folder()
        self._measure(can_stream=scratch is not None or not device.is_host)
        self._other_peaks = [start_up_estimate("tokenizer", self._counted_tokenizer_peak)]
        self._room(settings, text_bytes)  # before any download
        if device.is_host:
            self._other_peaks.append(self._loading_peak(scratch))
        self._room(settings, text_bytes)

        self._load(scratch)
        self._kept: set[Tensor] = set()  # the weights of `_in_files` that are in memory too
        self.make_room(settings, text_bytes)

        self.warn_of_no_prefix()

    def make_room(self, settings: SearchSettings, text_bytes: int) -> None:
        self._search_bytes, spare = self._room(settings, text_bytes)
        packed = self._packed
        if packed:
            room = packed.room_in(self._search_bytes + spare, self.limits, settings.beam)
            if room:
                self._keep_in_memory(set())
                packed.pack(self._offloader.store, room)
                self._search_bytes = room
                return
            packed.drop()
        kept = set()
        for weight in self._in_files:
            if weight.nbytes <= spare:
                kept.add(weight)
                spare -= weight.nbytes
        self._keep_in_memory(kept)

    def search(
        self,
        sources: list[Ids],
        direction: Direction,
        limits: list[int],
        settings: SearchSettings,
        banned: ArrayLike,
    ) -> list[list[Scored]]:
        if self._packed and self._packed.is_packed:
            return self._packed.search(sources, direction, limits, settings, banned)
        model = self._offloader, self._search_bytes, self.tokenizer
        return search(*model, sources, direction, limits, settings, banned)

    def token_scores(
        self, sources: list[Ids], targets: list[list[int]], direction: Direction
    ) -> list[NDArray[np.float32]]:
        if self._packed and self._packed.is_packed:
            return self._packed.token_scores(sources, targets, direction)
        return score(
            self._offloader, self._search_bytes, self.tokenizer, sources, direction, targets
        )

    def memory(self) -> MemoryReport:
        kept = sum(weight.nbytes for weight in self._kept)
        streams = len(self._kept) < len(self._in_files)
        if self._packed and self._packed.is_packed:
            kept = self._packed.nbytes
            streams = False
        ledger = self._ledger().adding({"weights": kept, "workspace": self._search_bytes})
        parts = {name: [nbytes, nbytes] for name, nbytes in ledger.parts.items()}
        parameters = _parameter_count(self._offloader.module)
        return MemoryReport(self._budget, ledger.total, parts, parameters, self._precision, streams)

    @property
    def _counted_tokenizer_peak(self) -> int:
        return self.tokenizer_peak if self.device.is_host else 0

    def _measure(self, *, can_stream: bool) -> None:
        """Find the sizes of the model and of the runtime, with no weights loaded."""
        device = self.device
        model = skeleton(self.tokenizer.config, self.source)
        self._network = network_of(model)
        self._converted_bytes = convert(model, self._precision, None)
        self._streamed_bytes = 0
        if can_stream:
            self._streamed_bytes = sum(weight.nbytes for weight in offloadable(model))
        self._resident_bytes = self._model_bytes(model) - self._streamed_bytes
        device.release_cached()
        name = f"pretrained-search-{device.torch.type}"
        runtime = runtime_estimate(name, device.held_bytes(), device.profile)
        self._runtime_bytes = runtime + device.profile.search_first_use_bytes

    def _model_bytes(self, model: nn.Module) -> int:
        tensors = (*model.parameters(), *model.buffers())
        return sum(tensor.nbytes for tensor in tensors) + self._converted_bytes

    def _loading_peak(self, scratch: Path | None) -> int:
        """A file that has to be read whole is there beside the weights that are made from it."""
        files = whole_load_bytes(self.source, scratch)
        if not files:
            return 0
        margin = self.device.profile.whole_load_margin
        return self._runtime_bytes + files + self._converted_bytes + margin

    def _load(self, scratch: Path | None) -> None:
        """Load the model, and leave its large weights in their files."""
        model = loaded(self.source, scratch)
        move_resident(model, self.device.torch)
        offloader = Offloader(model, Store(self.device, None))
        offloader.begin()
        tied = with_ties(model)
        convert(model, self._precision, offloader.store)
        offloader.begin()
        self._offloader = offloader
        self._packed = self._for_the_kernels(model, tied)

        # The decoder's weights are read at every step, so they are the first to be kept.
        parts = Parts(model)
        decoder = parts[self._network.decoder.name]
        every_step = {*decoder.parameters(), parts[self._network.head.weight]}
        weights = sorted(offloader.weights(), key=lambda weight: weight not in every_step)
        self._in_files = {
            weight: weight.detach() for weight in weights if offloader.store.holds(weight.detach())
        }
        self._streamed_bytes = sum(weight.nbytes for weight in self._in_files)
        self._resident_bytes = self._model_bytes(model) - self._streamed_bytes

    def _for_the_kernels(self, model: nn.Module, network: Network) -> PackedModel | None:
        kernels = usable_kernels(self.device.torch)[0]
        if kernels == TORCH or not can_search_compiled(network):
            return None
        return PackedModel(network, Parts(model), self.tokenizer, self._precision, kernels)

    def _keep_in_memory(self, kept: set[Tensor]) -> None:
        """Let go of the other large weights first, and then read these."""
        offloader = self._offloader
        for weight in self._kept - kept:
            weight.data = self._in_files[weight]
        if kept != self._kept:
            self.device.release_cached()
            offloader.begin()
        added = kept - self._kept
        for weight, in_file in self._in_files.items():
            if weight in added:
                copy = offloader.empty(weight.shape, weight.dtype, offloaded=False)
                weight.data = offloader.store.copy(copy, in_file)
        self._kept = kept

    def _ledger(self) -> Ledger:
        """Return what the model holds, besides the search and the large weights."""
        parts = {"runtime": self._runtime_bytes, "weights": self._resident_bytes}
        ledger = Ledger(self._budget, self.device.profile, parts)
        return ledger.with_reserve("temporaries").with_other_peaks(*self._other_peaks)

    def _room(self, settings: SearchSettings, text_bytes: int) -> tuple[int, int]:
        """Return the bytes for the search and for large weights, or raise `BudgetTooSmall`."""
        device = self.device
        beam = settings.beam
        fixed = self._ledger().adding_on_host({"text": text_bytes, "exit": exit_bytes()})
        least = least_room(self._network, device, self.limits, self.tokenizer.prefix, beam)
        smallest = fixed.adding({"workspace": least})
        if not smallest.fits:
            raise search_refusal(smallest, settings, on_host=device.is_host)
        room = room_for_search(self._network, device, beam, least, fixed.room, self._streamed_bytes)
        return room, fixed.room - room


def _parameter_count(model: nn.Module) -> int:
    converted = (module for module in model.modules() if isinstance(module, ConvertedLinear))
    in_converted = sum(layer.in_features * layer.out_features for layer in converted)
    return in_converted + sum(weight.numel() for weight in model.parameters())
