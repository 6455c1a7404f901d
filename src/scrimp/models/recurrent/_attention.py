"""Additive attention (Bahdanau, Cho and Bengio, 2015), one decoder step at a time.

Shapes: B sentences, K queries per sentence, S padded source length, D width.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from scrimp.memory._arena import Arena
from scrimp.ops._weights import Weight

Pair = tuple[Tensor, Tensor]  # the gradients of the keys and of the values


@dataclass(frozen=True)
class Attention:
    """softmax(score · tanh(keys + query)) @ values, for the first B sentences of a batch.

    Keeps: nothing. Transient: the tanh, (B, K, S, D). Saving it for every step is what makes other
    implementations use so much memory, so the backward pass recomputes it.
    """

    keys: Tensor  # (B, S, D)
    values: Tensor  # (B, S, 2D)
    bias: Tensor  # (B, 1, S): −inf at padding positions
    score: Weight
    arena: Arena

    def forward(self, queries: Tensor, weights: Tensor, context: Tensor) -> None:
        """From queries (B, K, D), write the weights (B, K, S) and the context (B, K, 2D)."""
        count = len(queries)
        with self.arena.frame():
            torch.mv(self._tanh(queries).flatten(0, 2), self.score.value[0], out=weights.view(-1))
        torch.softmax(weights.add_(self.bias[:count]), 2, out=weights)
        torch.bmm(weights, self.values[:count], out=context)

    def backward_(self, query: Tensor, weights: Tensor, context_grad: Tensor, grads: Pair) -> None:
        """Add to the key and value `grads`, and overwrite `query` with its gradient. K is 1."""
        count = len(query)
        keys_grad, values_grad = grads
        score = self.score.value[0]
        with self.arena.frame():
            values_grad[:count].addcmul_(weights.mT, context_grad)
            scores_grad = self.arena.take(*weights.shape)
            torch.bmm(context_grad, self.values[:count].mT, out=scores_grad).mul_(weights)
            scores_grad.addcmul_(weights, scores_grad.sum(2, keepdim=True), value=-1)
            tanh = self._tanh(query)
            self.score.grad[0].addmv_(tanh.flatten(0, 2).T, scores_grad.view(-1))
            inner_grad = torch.addcmul(score, tanh.square_(), score, value=-1, out=tanh)
            inner_grad *= scores_grad[..., None]
            keys_grad[:count] += inner_grad[:, 0]
            torch.sum(inner_grad, 2, out=query)

    def _tanh(self, queries: Tensor) -> Tensor:
        out = self.arena.take(*queries.shape[:2], *self.keys.shape[1:])
        return torch.add(self.keys[: len(queries), None], queries[:, :, None], out=out).tanh_()
