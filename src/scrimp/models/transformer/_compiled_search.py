"""The Transformer with packed weights, and its beam search in compiled code.

It finds what `beam_search` finds with `Decoding`, which is its fallback.
"""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from scrimp.memory._sizes import round_up
from scrimp.models._spec import LANGUAGE_TAG, Half
from scrimp.models.transformer._footprint import TransformerFootprint
from scrimp.models.transformer._model import sinusoids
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
_LOGITS = 512
_INT, _POINTER = ctypes.c_int64, ctypes.c_void_p


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class _Block(ctypes.Structure):
    _fields_ = _fields(_POINTER, "scale shift input output memory")


class _Tower(ctypes.Structure):
    _fields_ = (
        *_fields(_POINTER, "embedding tag scale shift"),
        ("layers", _INT),
        ("blocks", ctypes.POINTER(_Block)),
    )


class _Transformer(ctypes.Structure):
    _fields_ = (
        *_fields(_INT, "dim ffn heads"),
        ("sinusoids", _POINTER),
        *_fields(_Tower, "encoder decoder"),
        ("projection", _POINTER),
    )


class _SearchCall(ctypes.Structure):
    _fields_ = (
        ("model", _POINTER),
        *_fields(_INT, "sentences beam n_best end"),
        ("length_penalty", ctypes.c_double),
        *_fields(_POINTER, "sources source_starts target_starts banned"),
        *_fields(_POINTER, "targets lengths scores token_scores"),
        *_fields(_INT, "workers threads rows capacity"),
        ("scratch", _POINTER),
        ("scratch_bytes", _INT),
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
        packed = sum(Matrix.nbytes(s, self.precision) if s[1:] else 4 * s[0] for s in shapes)
        return packed + 4 * self.spec.positions * self.dim

    def search_bytes(self, shape: Shape, tiling: Tiling, beam: int) -> int:
        """Return the scratch memory in which one worker can search these sentences at once."""
        spec, rows = self.spec, max(beam, WORKER_ROWS)
        widths = spec.dim, spec.dim, max(3 * spec.dim, spec.ffn, _LOGITS)
        row = 4 * sum(map(row_stride, (*widths, max(spec.dim, spec.ffn) // 2 + 1)))
        entries = shape.source_tokens + shape.sentences * shape.longest_target * beam
        entry = 64 + round_up(8 * spec.decoder_layers * spec.dim, 64)
        candidates = round_up(16 * rows * (beam + 1), 64)
        return max(rows, shape.longest_source) * row + entries * entry + candidates


class CompiledTransformer:
    """The weights of all directions, which `fill` reads into each buffer in the spec's order."""

    def __init__(
        self, footprint: CompiledFootprint, kernels: str, fill: Callable[[Tensor], object]
    ) -> None:
        self._footprint, self._library, self.spec = footprint, library(kernels), footprint.spec
        self._sinusoids = sinusoids(self.spec.positions, self.spec.dim)
        self._weights: dict[str, Tensor | PackedMatrix] = {}
        self._structures: dict[Direction, _Transformer] = {}

        def filled(*shape: int) -> Tensor:
            fill(buffer := torch.empty(shape, dtype=torch.float32, device="cpu"))
            return buffer

        for name, shape in self.spec.shapes.items():
            if len(shape) == 1:
                self._weights[name] = filled(*shape)
                continue
            self._weights[name] = matrix = PackedMatrix(shape, footprint.precision, kernels)
            for block in matrix.blocks():
                matrix.write(block, filled(block.stop - block.start, shape[1]))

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
        count, starts = settings.n_best, _starts(limits)
        is_banned = np.zeros(self.spec.vocab_size, np.uint8)
        is_banned[np.asarray(banned, np.int64)] = 1
        targets = np.empty(count * starts[-1], np.int32)
        lengths = np.zeros((len(sources), count), np.int32)
        scores = np.full(lengths.shape, -np.inf, np.float32)
        arrays = {"banned": is_banned, "targets": targets, "lengths": lengths, "scores": scores}
        self._run(sources, direction, starts, settings, end, arrays, scratch)
        found = zip(starts.tolist(), limits, lengths.tolist(), scores.tolist(), strict=False)
        return [
            [
                (score, targets[count * start + rank * limit :][:length].tolist())
                for rank, (length, score) in enumerate(zip(*own, strict=True))
                if not rank or score > -np.inf
            ]
            for start, limit, *own in found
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
        starts, tokens = _starts(list(map(len, targets))), self._joined(targets)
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
        beam, threads, steps = settings.beam, torch.get_num_threads(), np.diff(target_starts)
        longest, limit = max(map(len, sources)), int(steps.max())
        assert steps.min() > 0 and max(longest, limit) <= self.spec.positions
        worst = Shape(1, longest, limit, longest, limit)
        room = len(scratch) // self._footprint.search_bytes(worst, Tiling(), beam)
        workers = min(threads, len(sources), room)
        if 2 * workers <= threads:  # it is then faster for the threads to share each matmul
            workers = 1
        arrays |= {"sources": self._joined(sources), "target_starts": target_starts}
        arrays["source_starts"] = _starts(list(map(len, sources)))
        if direction not in self._structures:
            self._structures[direction] = self._structure(direction)
        call = _SearchCall(
            model=ctypes.addressof(self._structures[direction]),
            sentences=len(sources),
            beam=beam,
            n_best=settings.n_best,
            end=end,
            length_penalty=settings.length_penalty,
            workers=workers,
            threads=threads if workers == 1 else 1,
            rows=beam * min(max(1, WORKER_ROWS // beam), -(-len(sources) // workers)),
            capacity=max(beam, WORKER_ROWS, longest),
            scratch=address(scratch),
            scratch_bytes=len(scratch) // workers // 64 * 64,
            **{name: array.ctypes.data for name, array in arrays.items()},
        )
        if not room or call_interruptibly(self._library.beam_search, call) != len(sources):
            raise RuntimeError("A sentence did not fit. This is a bug in scrimp; please report it.")

    def _joined(self, sentences: Sequence[ArrayLike]) -> NDArray[np.int32]:
        ids = np.concatenate(sentences, dtype=np.int32)
        assert 0 <= ids.min() <= ids.max() < self.spec.vocab_size
        return ids

    def _structure(self, direction: Direction) -> _Transformer:
        spec = self.spec.toward(direction)

        def pointer(role: str) -> int | None:
            weight = self._weights[spec.stored(role)] if role in spec.roles else None
            return weight.address if isinstance(weight, PackedMatrix) else address(weight)

        def tower(side: Half, embedding: str, tag: int | None, layers: int) -> _Tower:
            roles = "norm.scale", "norm.shift", "input", "output", "memory"
            names = [name for name, _ in spec.blocks(side)]
            blocks = (_Block(*(pointer(f"{name}.{role}") for role in roles)) for name in names)
            norm = (pointer(f"{side}.{role}") for role in roles[:2])
            return _Tower(pointer(embedding), tag, *norm, layers, (_Block * len(names))(*blocks))

        return _Transformer(
            *(spec.dim, spec.ffn, spec.heads, address(self._sinusoids)),
            tower("encoder", "tables.source", None, spec.encoder_layers),
            tower("decoder", "tables.target", pointer(LANGUAGE_TAG), spec.decoder_layers),
            pointer("tables.output"),
        )


def _starts(lengths: Sequence[int]) -> NDArray[np.int64]:
    return np.concatenate([[0], np.cumsum(lengths)], dtype=np.int64)
