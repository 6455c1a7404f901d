"""A pretrained model for translating, with as many of its weights in memory as fit."""

import logging

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from scrimp.backends._inputs import TextStatistics
from scrimp.backends.huggingface._converting import ConvertedLinear, convert
from scrimp.backends.huggingface._layers import Network
from scrimp.backends.huggingface._model import (
    loaded,
    scratch_folder,
    skeleton,
    whole_load_bytes,
)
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
from scrimp.memory._sizes import MIB, Size, budget_bytes, budget_too_small
from scrimp.memory._torch_build import build_advice, exit_bytes
from scrimp.memory.storage._store import Store
from scrimp.ops._quantising import Precision
from scrimp.planner._estimates import stable_estimate
from scrimp.runs._folder import RunFolder
from scrimp.runs._protocols import MemoryReport
from scrimp.search._beam_search import Scored
from scrimp.search._settings import SearchSettings
from scrimp.settings._resolve import ResolvedRun
from scrimp.text._sources import Direction
from scrimp.text._tokenizer import Ids
from scrimp.train_step.offloading._offloader import Offloader, offloadable
from scrimp.train_step.saving._pretrained import move_resident

_log = logging.getLogger("scrimp")
_UNKNOWN_RATIO = 1.5  # target tokens for each source token, where no training text tells
_STEP = 16 * MIB


class PretrainedInference(SavedModel):
    """The `Inference` for a Hugging Face model. It checks the budget before fetching weights."""

    ranks = ALONE
    _parts: dict[str, int]  # the bytes besides the search and the large weights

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
        self._precision = precision
        self.device, self._budget = device, budget_bytes(memory, device.available_bytes)
        super().__init__(run, folder)
        statistics = TextStatistics.of(folder) if self.is_run else (_UNKNOWN_RATIO, False)
        self.length_ratio, self.takes_paragraphs = statistics
        self.limits = limits_of(self.tokenizer.config, run.text.max_len, self.tokenizer.prefix)
        scratch = scratch_folder()
        self._can_stream = scratch is not None or not device.is_host
        self._loading_bytes = 0
        self._measure(skeleton(self.tokenizer.config, self.source))
        self._room(settings, text_bytes)
        self._loading_bytes = whole_load_bytes(self.source, scratch) * device.is_host
        self._room(settings, text_bytes)

        model = loaded(self.source, scratch)
        move_resident(model, device.torch)
        self._offloader = Offloader(model, Store(device, None))
        self._offloader.begin()
        convert(model, precision, self._offloader.store)
        self._offloader.begin()
        self._network = Network.of(model)
        # The decoder's weights are read at every step, so they are the first to be kept.
        early = {*self._network.decoder.module.parameters(), self._network.head}
        weights = sorted(self._offloader.weights(), key=lambda weight: weight not in early)
        self._in_files = {w: w.detach() for w in weights if self._offloader.store.holds(w.detach())}
        self._parts["weights"] = sum(
            w.nbytes for w in model.parameters() if w not in self._in_files
        )
        self._streamed_bytes = sum(weight.nbytes for weight in self._in_files)
        self._parts["weights"] += self._converted_bytes + sum(
            buffer.nbytes for buffer in model.buffers()
        )
        self._kept: set[torch.Tensor] = set()
        self.make_room(settings, text_bytes)
        if (
            self.source.is_t5
            and not self.is_run
            and not self.tokenizer.prefix
            and run.config.prefix is None
        ):
            _log.warning(
                f'{self.source} may need its task, as in --prefix "translate English to German: ".'
            )

    def make_room(self, settings: SearchSettings, text_bytes: int) -> None:
        self._search_bytes, spare = self._room(settings, text_bytes)
        kept, store = set(), self._offloader.store
        for weight in self._in_files:
            if weight.nbytes <= spare:
                kept.add(weight)
                spare -= weight.nbytes
        for weight in self._kept - kept:
            weight.data = self._in_files[weight]
        if kept != self._kept:
            self.device.release_cached()
            self._offloader.begin()
        for weight in (weight for weight in self._in_files if weight in kept - self._kept):
            copy = self._offloader.empty(weight.shape, weight.dtype, offloaded=False)
            weight.data = store.copy(copy, self._in_files[weight])
        self._kept = kept

    def search(
        self,
        sources: list[Ids],
        direction: Direction,
        limits: list[int],
        settings: SearchSettings,
        banned: ArrayLike,
    ) -> list[list[Scored]]:
        model = self._offloader, self._search_bytes, self.tokenizer
        return search(*model, sources, direction, limits, settings, banned)

    def token_scores(
        self, sources: list[Ids], targets: list[list[int]], direction: Direction
    ) -> list[NDArray[np.float32]]:
        return score(
            self._offloader, self._search_bytes, self.tokenizer, sources, direction, targets
        )

    def memory(self) -> MemoryReport:
        parts = self._parts | {"workspace": self._search_bytes}
        parts["weights"] += sum(weight.nbytes for weight in self._kept)
        count = sum(weight.numel() for weight in self._offloader.module.parameters())
        converted = (m for m in self._offloader.module.modules() if isinstance(m, ConvertedLinear))
        count += sum(each.in_features * each.out_features for each in converted)
        both = {name: [nbytes, nbytes] for name, nbytes in parts.items()}
        streams = len(self._kept) < len(self._in_files)
        return MemoryReport(
            self._budget, sum(parts.values()), both, count, self._precision, streams
        )

    def _measure(self, model: torch.nn.Module) -> None:
        self._converted_bytes = convert(model, self._precision, None)
        device, self._network = self.device, Network.of(model)
        self._streamed_bytes = sum(w.nbytes for w in offloadable(model)) * self._can_stream
        tensors = (*model.parameters(), *model.buffers())
        device.release_cached()
        runtime = stable_estimate(
            f"pretrained-search-{device.torch.type}", device.held_bytes(), _STEP
        )
        self._parts = {
            "runtime": runtime + device.profile.first_use_bytes // 2,
            "weights": sum(tensor.nbytes for tensor in tensors)
            + self._converted_bytes
            - self._streamed_bytes,
            "temporaries": device.profile.reserve_bytes,
        }
        is_counted = device.is_host and self.tokenizer_peak
        self._earlier_peak = is_counted and stable_estimate(
            "tokenizer", self.tokenizer_peak, 2 * _STEP
        )

    def _room(self, settings: SearchSettings, text_bytes: int) -> tuple[int, int]:
        """Return the bytes for the search and for large weights, or raise `BudgetTooSmall`."""
        device, beam = self.device, settings.beam
        fixed = sum(self._parts.values()) + (text_bytes + exit_bytes()) * device.is_host
        least = least_room(self._network, device, self.limits, self.tokenizer.prefix, beam)
        # A file that has to be read whole is there beside the weights that are made from it.
        loading = (
            self._loading_bytes
            and self._parts["runtime"] + self._loading_bytes + self._converted_bytes + 4 * _STEP
        )
        if (minimum := max(fixed + least, loading, self._earlier_peak)) > self._budget:
            flags = "--n-best or --beam" if settings.n_best > 1 else "--beam"
            hints = [f"A smaller {flags} needs less."] * (beam > 1)
            hints += build_advice(on_host=device.is_host)
            subject = f"Translating with a beam of {beam}"
            raise budget_too_small(subject, minimum, self._budget, *hints, flag=True)
        spare = self._budget - fixed
        room = room_for_search(self._network, device, beam, least, spare, self._streamed_bytes)
        return room, spare - room
