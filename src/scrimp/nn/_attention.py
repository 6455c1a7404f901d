"""Scaled dot-product attention on grids, a chunk of queries at a time.

Shapes: B sentences, H heads, T queries, S keys, d head size. Queries are (B × H, T, d), keys and
values (B × H, S, d). `bias` broadcasts to (B, H, T, S); None stands for the causal mask.
"""

import math

import torch
from torch import Tensor

from scrimp.memory._stack import Stack
from scrimp.nn._geometry import QUERY_CHUNK, spans


def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, stack: Stack) -> Tensor:
    """Equals `F.scaled_dot_product_attention`. Keeps: nothing. Transient: one chunk of scores."""
    out = stack.take(*q.shape)
    for queries in spans(q.shape[1], QUERY_CHUNK):
        with stack.frame():
            out[:, queries].baddbmm_(_probabilities(q, k, bias, queries, stack), v, beta=0)
    return out


def attend_backward(
    grad: Tensor,
    qkv: tuple[Tensor, ...],
    bias: Tensor | None,
    stack: Stack,
    out: tuple[Tensor, ...],
) -> None:
    """Write the gradients of q, k and v to `out`. Transient: two chunks of scores."""
    q, k, v = qkv
    q_grad, k_grad, v_grad = out
    scale = q.shape[2] ** -0.5
    for queries in spans(q.shape[1], QUERY_CHUNK):
        earlier = int(queries.start > 0)
        with stack.frame():
            p = _probabilities(q, k, bias, queries, stack)
            v_grad.baddbmm_(p.mT, grad[:, queries], beta=earlier)
            # Through the softmax: p * (g − sum(p * g)), where g is the gradient of p.
            scores = stack.take(*p.shape).baddbmm_(grad[:, queries], v.mT, beta=0).mul_(p)
            sums = torch.sum(scores, 2, keepdim=True, out=stack.take(*p.shape[:2], 1))
            scores.addcmul_(p, sums, value=-1)
            q_grad[:, queries].baddbmm_(scores, k, beta=0, alpha=scale)
            k_grad.baddbmm_(scores.mT, q[:, queries], beta=earlier, alpha=scale)


def _probabilities(
    q: Tensor, k: Tensor, bias: Tensor | None, queries: slice, stack: Stack
) -> Tensor:
    scores = stack.take(len(q), queries.stop - queries.start, k.shape[1])
    if bias is None:
        scores[1:] = scores[0].fill_(-math.inf).triu_(queries.start + 1)
    else:
        chunk = bias.expand(-1, -1, q.shape[1], -1)[:, :, queries]
        scores.view(len(bias), -1, *scores.shape[1:]).copy_(chunk)
    scores.baddbmm_(q[:, queries], k.mT, alpha=q.shape[2] ** -0.5)
    return torch.softmax(scores, 2, out=scores)
