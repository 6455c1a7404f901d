"""Beam search in compiled code, with no torch. It finds what `beam_search`, its fallback, does."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from scrimp.memory._sizes import round_up
from scrimp.models._network import Network
from scrimp.models.transformer._compiled_model import Sizes, Weights, compiled_model, position_count
from scrimp.ops._geometry import row_stride
from scrimp.ops.compiled._interrupts import call_interruptibly
from scrimp.ops.compiled._library import library
from scrimp.ops.compiled._packed import CACHE_LINE, aligned_zeros, pointer
from scrimp.planner._footprint import Shape
from scrimp.search._settings import GREEDY, Scored, SearchSettings
from scrimp.text._tokenizer import Ids

WORKER_ROWS = 128  # more hypotheses at once would push a worker's buffers out of its cache
# These sizes are those of csrc/transformer.h, csrc/cache.h and csrc/search.h.
_LOGITS = 512  # that are computed at once for each row
_ENTRY_BYTES = 64  # the links of an entry in the cache, before its keys and values
_CANDIDATE_BYTES = 16
_USUAL_TOKENS = 32  # in a source, for judging how much room a search can use
_USUAL_LIMIT = 2 * _USUAL_TOKENS


class _SearchCall(ctypes.Structure):
    """The fields of `SearchCall` in csrc/search.h."""

    _fields_ = (
        ("model", ctypes.c_void_p),
        ("sentences", ctypes.c_int64),
        ("beam", ctypes.c_int64),
        ("n_best", ctypes.c_int64),
        ("end", ctypes.c_int64),
        ("may_be_empty", ctypes.c_int64),
        ("prompt_length", ctypes.c_int64),
        ("length_penalty", ctypes.c_double),
        ("prompt", ctypes.c_void_p),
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


class Framing(NamedTuple):
    """How a translation starts and ends, with the fields as `beam_search` takes them."""

    prompt: Sequence[int]
    end: int
    may_be_empty: bool = False


class Means(NamedTuple):
    """What a search may use."""

    scratch_bytes: int
    threads: int


def scratch_range(sizes: Sizes, source: int, steps: int, beam: int, threads: int) -> range:
    """Return the sizes from what the longest sentence needs, to what keeps all threads busy."""
    least = scratch_bytes(sizes, Shape.single(source, steps), beam)
    count = max(1, WORKER_ROWS // beam)
    usual = Shape(count, count * _USUAL_TOKENS, count * _USUAL_LIMIT, _USUAL_TOKENS, _USUAL_LIMIT)
    most = threads * max(least, scratch_bytes(sizes, usual, beam))
    return range(least, most + 1)


def scratch_bytes(sizes: Sizes, shape: Shape, beam: int) -> int:
    """Return the memory in which one worker can search these sentences at once.

    A target's length includes any forced tokens.
    """
    rows = max(beam, WORKER_ROWS)
    narrow = max(sizes.dim, sizes.width)
    projected = max(sizes.widest_out, _LOGITS)
    converted = sizes.widest_in // 2 + 1  # a matmul's input, in bf16 or int8
    row_bytes = 4 * sum(map(row_stride, (narrow, narrow, projected, converted)))
    buffers = max(rows, shape.longest_source) * row_bytes

    entries = shape.source_tokens + shape.sentences * shape.longest_target * beam
    keys_and_values = round_up(2 * 4 * sizes.decoder_layers * sizes.width, CACHE_LINE)
    cache = entries * (_ENTRY_BYTES + keys_and_values)
    # One candidate more than the beam, since one may be the end.
    candidates = round_up(_CANDIDATE_BYTES * rows * (beam + 1), CACHE_LINE)
    return buffers + cache + candidates


class CompiledSearch:
    """The search of one network, over weights that were packed for the `kernels`."""

    def __init__(self, network: Network, weights: Weights, kernels: str) -> None:
        self._network = network
        self._weights = weights
        self._sizes = Sizes.of(network)
        self._model = compiled_model(network, weights)
        self._library = library(kernels)
        self._classes = network.head.outputs
        assert self._classes <= len(weights[network.decoder.embedding])

    def search(
        self,
        sources: Sequence[Ids],
        limits: Sequence[int],
        settings: SearchSettings,
        framing: Framing,
        banned: ArrayLike,
        means: Means,
    ) -> list[list[Scored]]:
        """Return each source's best translations. It is fastest if they come shortest first."""
        # The longest start first, so that the workers end together.
        sources = sources[::-1]
        limits = limits[::-1]
        count = settings.n_best
        starts = _starts(limits)
        is_banned = np.zeros(self._classes, np.uint8)
        is_banned[np.asarray(banned, np.int64)] = 1
        targets = np.empty(count * starts[-1], np.int32)
        lengths = np.zeros((len(sources), count), np.int32)
        scores = np.full(lengths.shape, -np.inf, np.float32)
        arrays = {"banned": is_banned, "targets": targets, "lengths": lengths, "scores": scores}
        self._run(sources, starts, settings, framing, arrays, means)
        sentences = zip(starts.tolist(), limits, lengths.tolist(), scores.tolist(), strict=False)
        found = [
            _n_best(targets[count * start :], limit, own_lengths, own_scores)
            for start, limit, own_lengths, own_scores in sentences
        ]
        return found[::-1]

    def token_scores(
        self,
        sources: Sequence[Ids],
        targets: Sequence[Sequence[int]],
        framing: Framing,
        means: Means,
    ) -> list[NDArray[np.float32]]:
        """Return the log-probability of each token of each target."""
        starts = _starts(list(map(len, targets)))
        tokens = _joined(targets, self._classes)
        scores = np.empty(len(tokens), np.float32)
        arrays = {"targets": tokens, "token_scores": scores}
        self._run(sources, starts, GREEDY, framing, arrays, means)
        return np.split(scores, starts[1:-1])

    def _run(
        self,
        sources: Sequence[Ids],
        target_starts: NDArray[np.int64],
        settings: SearchSettings,
        framing: Framing,
        arrays: dict[str, Any],
        means: Means,
    ) -> None:
        network = self._network
        beam = settings.beam
        steps = np.diff(target_starts)
        longest = max(map(len, sources))
        limit = int(steps.max()) + len(framing.prompt) - 1
        assert steps.min() > 0
        assert min(map(len, sources)) > 0
        assert longest <= position_count(network.encoder, self._weights)
        assert limit <= position_count(network.decoder, self._weights)

        worst = Shape(1, longest, limit, longest, limit)
        fitting_workers = means.scratch_bytes // scratch_bytes(self._sizes, worst, beam)
        threads = means.threads
        workers = min(threads, len(sources), fitting_workers)
        if 2 * workers <= threads:  # it is then faster for the threads to share each matmul
            workers = 1
        sentences_each = min(max(1, WORKER_ROWS // beam), math.ceil(len(sources) / workers))

        arrays["prompt"] = _joined([framing.prompt], len(self._weights[network.decoder.embedding]))
        arrays["sources"] = _joined(sources, len(self._weights[network.encoder.embedding]))
        arrays["source_starts"] = _starts(list(map(len, sources)))
        arrays["target_starts"] = target_starts
        scratch = aligned_zeros(means.scratch_bytes)
        call = _SearchCall(
            model=ctypes.addressof(self._model),
            sentences=len(sources),
            beam=beam,
            n_best=settings.n_best,
            end=framing.end,
            may_be_empty=framing.may_be_empty,
            prompt_length=len(framing.prompt),
            length_penalty=settings.length_penalty,
            workers=workers,
            threads=threads if workers == 1 else 1,
            rows=beam * sentences_each,
            capacity=max(beam, WORKER_ROWS, longest),
            scratch=pointer(scratch),
            scratch_bytes=len(scratch) // workers // CACHE_LINE * CACHE_LINE,
            **{name: array.ctypes.data for name, array in arrays.items()},
        )
        finished = call_interruptibly(self._library.beam_search, call) if fitting_workers else 0
        if finished != len(sources):
            raise RuntimeError("A sentence did not fit. This is a bug in scrimp; please report it.")


def _joined(sentences: Sequence[ArrayLike], vocab_size: int) -> NDArray[np.int32]:
    """The kernels do not check an id, and would read outside a table."""
    ids = np.concatenate(sentences, dtype=np.int32)
    assert 0 <= ids.min() <= ids.max() < vocab_size
    return ids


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
