"""The kernels that do in one pass what lies between the matmuls of training.

They take matrices of fp32 or bf16, and allocate nothing that grows with the rows.
"""

import ctypes
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from scrimp.memory._arena import Arena
from scrimp.ops._geometry import DROPOUT_POOL, attention_floats
from scrimp.ops.compiled._library import TORCH, address, library

_WORTH_THREADS = 2**14  # elements; with fewer, waking the other threads costs more than it saves


class Masks(NamedTuple):
    """The dropout masks of one site, as `KeyedDropout` defines them."""

    pool: Tensor
    keys: Tensor  # of each row
    multiplier: int


class Sentences(NamedTuple):
    """The queries, or the keys followed by the values, of packed sentences."""

    rows: Tensor  # may be some of a matrix's columns
    starts: NDArray[np.int64]  # each sentence's first row, and then the end


class AttentionCall(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("sentences", "heads", "size", "causal", "itemsize")),
        *((name, ctypes.c_void_p) for name in ("query_starts", "key_starts")),
        *((name, ctypes.c_int64) for name in ("query_stride", "key_stride")),
        *((name, ctypes.c_void_p) for name in ("queries", "keys", "mixed")),
        *((name, ctypes.c_void_p) for name in ("queries_grad", "keys_grad", "scratch")),
        ("scratch_floats", ctypes.c_int64),
    )


class FusedKernels:
    """One build of the kernels, which runs on up to `threads` threads."""

    def __init__(self, name: str, threads: int) -> None:
        self._library = library(name)
        self.threads = threads

    @staticmethod
    def named(name: str) -> "FusedKernels | None":
        return None if name == TORCH else FusedKernels(name, torch.get_num_threads())

    def layer_norm(self, x: Tensor, scale: Tensor, shift: Tensor, out: Tensor) -> Tensor:
        self._library.layer_norm(*self._over(x), *map(address, (x, scale, shift)), *_typed(out))
        return out

    def layer_norm_backward(
        self, grad: Tensor, x: Tensor, scale: Tensor, add_to: tuple[Tensor, Tensor, Tensor]
    ) -> None:
        """Add to the gradients of `x`, of the scale and of the shift."""
        pointers = map(address, (x, scale, *add_to))
        self._library.layer_norm_backward(*self._over(x), *_typed(grad), *pointers)

    def add_dropped(
        self, residual: Tensor | None, branch: Tensor, masks: Masks | None, out: Tensor
    ) -> Tensor:
        """Write `residual + masks * branch` to `out`, which may be either of them."""
        pool, keys, multiplier = masks or (None, None, 0)
        dropout = address(pool), address(keys), multiplier, DROPOUT_POOL.bit_length() - 1
        inputs = address(residual), *_typed(branch)
        self._library.add_dropped(*self._over(branch), *inputs, *dropout, *_typed(out))
        return out

    def cross_entropy_(
        self,
        logits: Tensor,
        target: Tensor,
        ignore_index: int,
        smoothing: float,
        scale: Tensor | None,
        losses: Tensor,
    ) -> None:
        """Write each row's loss, and overwrite `logits`: with `scale`, by their scaled gradient."""
        settings = address(target), ignore_index, smoothing, address(scale)
        self._library.cross_entropy(
            *self._over(logits), *_typed(logits), *settings, address(losses)
        )

    def attend(
        self,
        queries: Sentences,
        keys: Sentences,
        heads: int,
        causal: bool,
        mixed: Tensor,
        arena: Arena,
        grads: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        """Write the attention to `mixed`, with zeros in the rows after the last sentence.

        With `grads`, `mixed` is the gradient of that result instead, and those of the queries and
        the keys are written to `grads`, which are laid out as they are.
        """
        count = len(queries.starts) - 1
        size = mixed.shape[1] // heads
        floats = attention_floats(int(np.diff(keys.starts).max()), size, backward=bool(grads))
        call = AttentionCall(
            sentences=count,
            heads=heads,
            size=size,
            causal=causal,
            itemsize=mixed.element_size(),
            query_starts=queries.starts.ctypes.data,
            key_starts=keys.starts.ctypes.data,
            query_stride=queries.rows.stride(0),
            key_stride=keys.rows.stride(0),
            queries=queries.rows.data_ptr(),
            keys=keys.rows.data_ptr(),
            mixed=address(mixed),
            scratch_floats=floats,
        )
        if grads:
            queries_grad, keys_grad = grads
            call.queries_grad = queries_grad.data_ptr()
            call.keys_grad = keys_grad.data_ptr()
            _zero_padding(queries_grad, queries)
            _zero_padding(keys_grad, keys)
        else:
            _zero_padding(mixed, queries)
        with arena.frame():
            call.scratch = address(arena.take(min(self.threads, count * heads), floats))
            self._library.attend(self.threads, ctypes.byref(call))

    def _over(self, x: Tensor) -> tuple[int, int, int]:
        """Return the threads, rows and columns of a call."""
        rows, columns = x.shape
        threads = self.threads if rows * columns >= _WORTH_THREADS else 1
        return threads, rows, columns


def _zero_padding(rows: Tensor, sentences: Sentences) -> None:
    end = int(sentences.starts[-1])
    if end < len(rows):
        rows[end:].zero_()


def _typed(tensor: Tensor) -> tuple[int | None, int]:
    return address(tensor), tensor.element_size()
