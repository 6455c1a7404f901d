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

_WORTH_THREADS = 2**14  # elements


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
        self._library, self.threads = library(name), threads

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
        count, size = len(queries.starts) - 1, mixed.shape[1] // heads
        floats = attention_floats(int(np.diff(keys.starts).max()), size, backward=bool(grads))
        written = zip(grads, (queries, keys), strict=True) if grads else [(mixed, queries)]
        for rows, side in written:
            if (end := int(side.starts[-1])) < len(rows):
                rows[end:].zero_()
        with arena.frame():
            call = AttentionCall(
                *(count, heads, size, causal, mixed.element_size()),
                *(side.starts.ctypes.data for side in (queries, keys)),
                *(side.rows.stride(0) for side in (queries, keys)),
                *(side.rows.data_ptr() for side in (queries, keys)),
                address(mixed),
                *([grad.data_ptr() for grad in grads] if grads else [None, None]),
                address(arena.take(min(self.threads, count * heads), floats)),
                floats,
            )
            self._library.attend(self.threads, ctypes.byref(call))

    def _over(self, x: Tensor) -> tuple[int, int, int]:
        """Return the threads, rows and columns of a call."""
        rows, columns = x.shape
        return self.threads if rows * columns >= _WORTH_THREADS else 1, rows, columns


def _typed(tensor: Tensor) -> tuple[int | None, int]:
    return address(tensor), tensor.element_size()
