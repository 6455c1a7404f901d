"""Scaled dot-product attention on padded batches, a chunk of queries at a time.

Shapes: B sentences, H heads, T queries, S keys, d head size. Queries are (B × H, T, d), keys and
values (B × H, S, d).
"""

import math
from typing import Literal

import torch
from torch import Tensor

from scrimp.memory._arena import Arena
from scrimp.ops._geometry import QUERY_CHUNK, keeps_probabilities, spans

Mask = Tensor | Literal["causal"]  # a tensor is a bias that broadcasts to (B, H, T, S)


class Attention:
    """The equivalent of `F.scaled_dot_product_attention`, with its backward pass.

    Keeps: the probabilities if the sentences are short, and otherwise nothing. Transient: a
    transposed copy of the keys or the values, and a chunk of scores; two of each in a backward pass
    that recomputes the probabilities.
    """

    def __init__(self, shape: tuple[int, int, int], mask: Mask, arena: Arena) -> None:
        """Reserve room for probabilities of `shape`, (B × H, T, S), if they will be saved."""
        self._mask = mask
        self._arena = arena
        self._kept: Tensor | None = None
        if keeps_probabilities(*shape[1:]):
            self._kept = arena.take(*shape)

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out = self._arena.take(*q.shape)
        with self._arena.frame():
            keys = self._transposed(k)
            if self._kept is not None:
                return out.baddbmm_(probabilities(q, keys, self._mask, self._kept), v, beta=0)
            for queries in spans(q.shape[1], QUERY_CHUNK):
                with self._arena.frame():
                    out[:, queries].baddbmm_(self._chunk(q, keys, queries), v, beta=0)
        return out

    def backward(self, grad: Tensor, qkv: tuple[Tensor, ...], out: tuple[Tensor, ...]) -> None:
        """Write the gradients of q, k and v to `out`."""
        q, k, v = qkv
        q_grad, k_grad, v_grad = out
        arena = self._arena
        scale = q.shape[2] ** -0.5
        with arena.frame():
            values = self._transposed(v)
            keys = self._transposed(k) if self._kept is None else k
            for queries in spans(q.shape[1], QUERY_CHUNK):
                earlier = int(queries.start > 0)  # the first chunk writes, and the others add
                part = grad[:, queries]
                with arena.frame():
                    p = self._kept
                    if p is None:
                        p = self._chunk(q, keys, queries)
                    v_grad.baddbmm_(p.mT, part, beta=earlier)
                    # Through the softmax: p * (g − sum(p * g)), where g is the gradient of p.
                    scores = arena.take(*p.shape).baddbmm_(part, values, beta=0).mul_(p)
                    sums = torch.sum(scores, 2, keepdim=True, out=arena.take(*p.shape[:2], 1))
                    scores.addcmul_(p, sums, value=-1)
                    q_grad[:, queries].baddbmm_(scores, k, beta=0, alpha=scale)
                    k_grad.baddbmm_(scores.mT, q[:, queries], beta=earlier, alpha=scale)

    def _chunk(self, q: Tensor, keys: Tensor, queries: slice) -> Tensor:
        """Return the probabilities of one chunk of queries."""
        scores = self._arena.take(len(q), queries.stop - queries.start, keys.shape[2])
        return probabilities(q[:, queries], keys, self._mask, scores, queries.start)

    def _transposed(self, padded: Tensor) -> Tensor:
        """Transpose, on a CPU by a copy: MKL's small matmuls are 3× slower if they transpose."""
        flipped = padded.mT
        if flipped.is_cuda:
            return flipped
        return self._arena.take(*flipped.shape).copy_(flipped)


def probabilities(q: Tensor, keys: Tensor, mask: Mask, out: Tensor, first_query: int = 0) -> Tensor:
    """Write each query's attention weights to `out` and return it. `keys` is (B × H, d, S)."""
    if isinstance(mask, str):
        out[1:] = out[0].fill_(-math.inf).triu_(first_query + 1)
    else:
        out.view(mask.shape[0], -1, *out.shape[1:]).copy_(mask)
    out.baddbmm_(q, keys, alpha=q.shape[2] ** -0.5)
    return torch.softmax(out, 2, out=out)
