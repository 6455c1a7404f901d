"""A Transformer whose weights are all in memory, with a search that fills the rest of a budget."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from scrimp.backends._search_refusal import search_refusal
from scrimp.backends.compiled._model import SavedTransformer
from scrimp.backends.compiled._weights import read_weights
from scrimp.memory._allocator import tune_allocator
from scrimp.memory._device_memory import HOST_MEMORY
from scrimp.memory._estimates import stable_estimate
from scrimp.memory._ledger import Ledger, start_up_estimate
from scrimp.memory._profiles import HOST
from scrimp.memory._sizes import MIB, Size, budget_bytes
from scrimp.memory._torch_build import exit_bytes, has_loaded_torch
from scrimp.models.transformer._compiled_model import Sizes
from scrimp.models.transformer._compiled_search import CompiledSearch, Means, scratch_range
from scrimp.ops._precision import Precision
from scrimp.ops.compiled._library import usable_builds, usual_threads
from scrimp.runs._protocols import MemoryReport
from scrimp.search._settings import Scored, SearchSettings
from scrimp.text._sources import Direction
from scrimp.text._tokenizer import Ids, Tokenizer
from scrimp.utils._forking import usable_threads

# What loads on first use, such as the rules for sentences and numbers, and a window of lines with
# its tokens and translations.
_TEMPORARY_BYTES = 20 * MIB
_RUNTIME_STEP = 4 * MIB  # without torch, the runtime varies less from one process to the next
_THREAD_BYTES = MIB // 4  # a worker's stack and lists


class CompiledInference:
    """The `Inference` that needs no torch. An int8 file runs in int8, whatever `precision` is."""

    def __init__(
        self,
        model: SavedTransformer,
        threads: int | None,
        memory: Size | None,
        settings: SearchSettings,
        text_bytes: int,
        precision: Precision,
    ) -> None:
        self._model = model
        self._text = text = model.text
        self.directions = text.directions
        self.limits = text.limits
        self.length_ratio, self.takes_paragraphs = model.statistics
        self._kernels = usable_builds()[0]
        self._asked_threads = threads
        self._precision: Precision = "int8" if model.tensors.is_int8 else precision
        self._sizes = Sizes.of(model.network(text.directions[0]))
        self._searches: dict[Direction, CompiledSearch] = {}

        tune_allocator()
        self._fixed = self._fixed_parts(budget_bytes(memory, HOST_MEMORY.available_bytes))
        self.make_room(settings, text_bytes)
        read = read_weights(
            model.file, model.tensors, self._precision, self._kernels, model.way_out
        )
        self._weights = {**model.computed, **read}

    @property
    def tokenizer(self) -> Tokenizer:
        return self._text.tokenizer

    def direction(
        self, source: str | None, target: str | None, names: tuple[str, str]
    ) -> Direction:
        return self._text.direction(source, target, names)

    def make_room(self, settings: SearchSettings, text_bytes: int) -> None:
        threads = usable_threads(self._asked_threads) or usual_threads(self._kernels)
        source = self.limits.searched + self._text.added_tokens
        steps = self.limits.generated + 1  # with a forced token
        useful = scratch_range(self._sizes, source, steps, settings.beam, threads)
        fixed = self._fixed.adding({"text": text_bytes, "temporaries": threads * _THREAD_BYTES})
        smallest = fixed.adding({"workspace": useful[0]})
        if not smallest.fits:
            raise search_refusal(smallest, settings, on_host=has_loaded_torch())
        self._means = Means(min(fixed.room, useful[-1]), threads)
        self._ledger = fixed.adding({"workspace": self._means.scratch_bytes})

    def search(
        self,
        sources: list[Ids],
        direction: Direction,
        limits: list[int],
        settings: SearchSettings,
        banned: ArrayLike,
    ) -> list[list[Scored]]:
        tagged = self._text.tagged(sources, direction)
        framing = self._text.framing(direction, settings.beam)
        return self._toward(direction).search(
            tagged, limits, settings, framing, banned, self._means
        )

    def token_scores(
        self, sources: list[Ids], targets: list[list[int]], direction: Direction
    ) -> list[NDArray[np.float32]]:
        tagged = self._text.tagged(sources, direction)
        framing = self._text.framing(direction, beam=1)
        return self._toward(direction).token_scores(tagged, targets, framing, self._means)

    def memory(self) -> MemoryReport:
        ledger = self._ledger
        return MemoryReport(
            budget_bytes=ledger.budget,
            predicted_peak_bytes=ledger.peak,
            parts={name: [nbytes, nbytes] for name, nbytes in ledger.breakdown().items()},
            parameters=self._model.tensors.parameters,
            precision=self._precision,
            offloads=False,
        )

    def _toward(self, direction: Direction) -> CompiledSearch:
        if direction not in self._searches:
            network = self._model.network(direction)
            self._searches[direction] = CompiledSearch(network, self._weights, self._kernels)
        return self._searches[direction]

    def _fixed_parts(self, budget: int) -> Ledger:
        """The runtime is measured with the tokenizer in it."""
        HOST_MEMORY.release_cached()
        held = HOST_MEMORY.held_bytes()
        step = HOST.calibrated_runtime_step if has_loaded_torch() else _RUNTIME_STEP
        runtime = stable_estimate("compiled-search", held, step)
        parts = {
            "runtime": runtime,
            "weights": self._model.tensors.nbytes(self._precision),
            "temporaries": _TEMPORARY_BYTES,
        }
        peaks = [start_up_estimate("tokenizer", self._model.tokenizer_peak)]
        if has_loaded_torch():
            peaks.append(runtime + exit_bytes())
        return Ledger(budget, HOST, parts, unit=MIB).with_other_peaks(*peaks)
