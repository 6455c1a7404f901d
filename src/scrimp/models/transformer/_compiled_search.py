"""The Transformer with packed weights, and its beam search in compiled code.

It finds what `beam_search` finds with `ArenaDecoding`, which is its fallback.
"""

import ctypes
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from scrimp.memory._sizes import round_up
from scrimp.models.transformer._compiled_model import CompiledModel, compiled_model
from scrimp.models.transformer._footprint import TransformerFootprint
from scrimp.models.transformer._model import sinusoids
from scrimp.models.transformer._spec import SINUSOIDS
from scrimp.ops._geometry import Tiling, row_stride
from scrimp.ops._matrix import Matrix
from scrimp.ops._quantising import Precision
from scrimp.ops.compiled._interrupts import call_interruptibly
from scrimp.ops.compiled._library import address, library
from scrimp.ops.compiled._packed import PackedMatrix
from scrimp.planner._footprint import Shape
from scrimp.search._beam_search import Scored
from scrimp.search._settings import GREEDY, SearchSettings
from scrimp.text._sources import Direction
from scrimp.text._tokenizer import Ids

WORKER_ROWS = 128  # more hypotheses at once would push a worker's buffers out of its cache
# These sizes are those of csrc/transformer.h and csrc/search.h.
_LOGITS = 512  # that are computed at once for each row
_CACHE_LINE = 64  # bytes, to which each part of the scratch memory is aligned
_ENTRY_BYTES = 64  # the links of an entry in the cache, before its keys and values
_CANDIDATE_BYTES = 16


class _SearchCall(ctypes.Structure):
    """The fields of `SearchCall` in csrc/search.h."""

    _fields_ = (
        ("model", ctypes.c_void_p),
        ("sentences", ctypes.c_int64),
        ("beam", ctypes.c_int64),
        ("n_best", ctypes.c_int64),
        ("end", ctypes.c_int64),
        ("length_penalty", ctypes.c_double),
        ("sources", ctypes.c_void_p),
        ("source_starts", ctypes.c_void_p),
        ("target_starts", ctypes.c_void_p),
        ("banned", ctypes.c_void_p),
        ("targets", ctypes.c_void_p),
        ("lengths", ctypes.c_void_p),
        ("scores", ctypes.c_void_p),
        ("token_scores", ctypes.c_void_p),
        ("workers", ctypes.c_int64),
        ("threads", ctypes.c_int64),
        ("rows", ctypes.c_int64),
        ("capacity", ctypes.c_int64),
        ("scratch", ctypes.c_void_p),
        ("scratch_bytes", ctypes.c_int64),
    )


@dataclass(frozen=True)
class CompiledFootprint(TransformerFootprint):
    """The memory of `CompiledTransformer`, which only searches."""

    precision: Precision = "fp32"

    @cached_property
    def largest_block(self) -> int:
        return 0  # no library packs a copy

    def weight_bytes(self) -> int:
        shapes = self.spec.shapes.values()
        matrices = sum(Matrix.nbytes(shape, self.precision) for shape in shapes if len(shape) == 2)
        vectors = sum(4 * shape[0] for shape in shapes if len(shape) == 1)
        positions = 4 * self.spec.positions * self.dim
        return matrices + vectors + positions

    def search_bytes(self, shape: Shape, tiling: Tiling, beam: int) -> int:
        """Return the scratch memory in which one worker can search these sentences at once."""
        spec = self.spec
        rows = max(beam, WORKER_ROWS)
        projected = max(3 * spec.dim, spec.ffn, _LOGITS)
        converted = max(spec.dim, spec.ffn) // 2 + 1  # a matmul's input, in bf16 or int8
        row_bytes = 4 * sum(map(row_stride, (spec.dim, spec.dim, projected, converted)))
        buffers = max(rows, shape.longest_source) * row_bytes

        entries = shape.source_tokens + shape.sentences * shape.longest_target * beam
        keys_and_values = round_up(2 * 4 * spec.decoder_layers * spec.dim, _CACHE_LINE)
        cache = entries * (_ENTRY_BYTES + keys_and_values)
        # One candidate more than the beam, since one may be the end.
        candidates = round_up(_CANDIDATE_BYTES * rows * (beam + 1), _CACHE_LINE)
        return buffers + cache + candidates


class CompiledTransformer:
    """The weights of all directions, which `fill` reads into each buffer in the spec's order."""

    def __init__(
        self, footprint: CompiledFootprint, kernels: str, fill: Callable[[Tensor], object]
    ) -> None:
        self.spec = footprint.spec
        self._footprint = footprint
        self._library = library(kernels)
        self._models: dict[Direction, CompiledModel] = {}
        self._weights: dict[str, Tensor | PackedMatrix] = {}
        self._weights[SINUSOIDS] = sinusoids(self.spec.positions, self.spec.dim)

        def filled(*shape: int) -> Tensor:
            buffer = torch.empty(shape, dtype=torch.float32, device="cpu")
            fill(buffer)
            return buffer

        for name, shape in self.spec.shapes.items():
            if len(shape) == 1:
                self._weights[name] = filled(*shape)
                continue
            matrix = PackedMatrix(shape, footprint.precision, kernels)
            for block in matrix.blocks():
                matrix.write(block, filled(block.stop - block.start, shape[1]))
            self._weights[name] = matrix

    def search(
        self,
        sources: Sequence[Ids],
        direction: Direction,
        limits: Sequence[int],
        settings: SearchSettings,
        end: int,
        banned: ArrayLike,
        scratch: Tensor,
    ) -> list[list[Scored]]:
        """Return each source's best translations. It is fastest with the longest sources first."""
        count = settings.n_best
        starts = _starts(limits)
        is_banned = np.zeros(self.spec.vocab_size, np.uint8)
        is_banned[np.asarray(banned, np.int64)] = 1
        targets = np.empty(count * starts[-1], np.int32)
        lengths = np.zeros((len(sources), count), np.int32)
        scores = np.full(lengths.shape, -np.inf, np.float32)
        arrays = {"banned": is_banned, "targets": targets, "lengths": lengths, "scores": scores}
        self._run(sources, direction, starts, settings, end, arrays, scratch)
        sentences = zip(starts.tolist(), limits, lengths.tolist(), scores.tolist(), strict=False)
        return [
            _n_best(targets[count * start :], limit, own_lengths, own_scores)
            for start, limit, own_lengths, own_scores in sentences
        ]

    def token_scores(
        self,
        sources: Sequence[Ids],
        direction: Direction,
        targets: Sequence[Sequence[int]],
        end: int,
        scratch: Tensor,
    ) -> list[NDArray[np.float32]]:
        """Return the log-probability of each token of each target."""
        starts = _starts(list(map(len, targets)))
        tokens = self._joined(targets)
        scores = np.empty(len(tokens), np.float32)
        arrays = {"targets": tokens, "token_scores": scores}
        self._run(sources, direction, starts, GREEDY, end, arrays, scratch)
        return np.split(scores, starts[1:-1])

    def _run(
        self,
        sources: Sequence[Ids],
        direction: Direction,
        target_starts: NDArray[np.int64],
        settings: SearchSettings,
        end: int,
        arrays: dict[str, Any],
        scratch: Tensor,
    ) -> None:
        beam = settings.beam
        steps = np.diff(target_starts)
        longest = max(map(len, sources))
        limit = int(steps.max())
        assert steps.min() > 0
        assert max(longest, limit) <= self.spec.positions

        worst = Shape(1, longest, limit, longest, limit)
        fitting_workers = len(scratch) // self._footprint.search_bytes(worst, Tiling(), beam)
        threads = torch.get_num_threads()
        workers = min(threads, len(sources), fitting_workers)
        if 2 * workers <= threads:  # it is then faster for the threads to share each matmul
            workers = 1
        sentences_each = min(max(1, WORKER_ROWS // beam), math.ceil(len(sources) / workers))

        arrays["sources"] = self._joined(sources)
        arrays["source_starts"] = _starts(list(map(len, sources)))
        arrays["target_starts"] = target_starts
        call = _SearchCall(
            model=ctypes.addressof(self._model(direction)),
            sentences=len(sources),
            beam=beam,
            n_best=settings.n_best,
            end=end,
            length_penalty=settings.length_penalty,
            workers=workers,
            threads=threads if workers == 1 else 1,
            rows=beam * sentences_each,
            capacity=max(beam, WORKER_ROWS, longest),
            scratch=address(scratch),
            scratch_bytes=len(scratch) // workers // _CACHE_LINE * _CACHE_LINE,
            **{name: array.ctypes.data for name, array in arrays.items()},
        )
        finished = call_interruptibly(self._library.beam_search, call) if fitting_workers else 0
        if finished != len(sources):
            raise RuntimeError("A sentence did not fit. This is a bug in scrimp; please report it.")

    def _joined(self, sentences: Sequence[ArrayLike]) -> NDArray[np.int32]:
        ids = np.concatenate(sentences, dtype=np.int32)
        assert 0 <= ids.min() <= ids.max() < self.spec.vocab_size
        return ids

    def _model(self, direction: Direction) -> CompiledModel:
        if direction not in self._models:
            network = self.spec.toward(direction).network
            self._models[direction] = compiled_model(network, self._address)
        return self._models[direction]

    def _address(self, name: str) -> int | None:
        weight = self._weights[name]
        return weight.address if isinstance(weight, PackedMatrix) else address(weight)


def _n_best(
    targets: NDArray[np.int32], limit: int, lengths: list[int], scores: list[float]
) -> list[Scored]:
    """Read one sentence's translations, which have `limit` places each at the start of `targets`.

    A search may find fewer than it was asked for, but never none.
    """
    return [
        (score, targets[rank * limit :][:length].tolist())
        for rank, (length, score) in enumerate(zip(lengths, scores, strict=True))
        if rank == 0 or score > -np.inf
    ]


def _starts(lengths: Sequence[int]) -> NDArray[np.int64]:
    return np.concatenate([[0], np.cumsum(lengths)], dtype=np.int64)
