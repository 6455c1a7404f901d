"""Embeddings, dense or sharded over ranks. Rows are scaled by √dim, for unit variance."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from scrimp.memory._arena import Arena
from scrimp.ops._geometry import spans
from scrimp.sparse._rows import add_rows_
from scrimp.sparse._shard import Shard, rows_in_a_round


class Embedding(Protocol):
    """An embedding lookup with its backward pass."""

    def embed(self, ids: Tensor, arena: Arena) -> Tensor: ...

    def backward(self, ids: Tensor, grad: Tensor) -> None:
        """Add `grad` to the gradient of the rows in `ids` only. May overwrite `grad`."""


@dataclass(frozen=True)
class DenseEmbedding:
    """An embedding table that this rank holds in full."""

    value: Tensor
    grad: Tensor

    def embed(self, ids: Tensor, arena: Arena) -> Tensor:
        dim = self.value.shape[1]
        return torch.index_select(self.value, 0, ids, out=arena.take(len(ids), dim)).mul_(dim**0.5)

    def backward(self, ids: Tensor, grad: Tensor) -> None:
        add_rows_(self.grad, ids, grad, gain=grad.shape[1] ** 0.5)


@dataclass(frozen=True)
class TaggedEmbedding:
    """An embedding that adds one learned vector to every row that is looked up."""

    embedding: Embedding
    tag: Tensor
    tag_grad: Tensor

    def embed(self, ids: Tensor, arena: Arena) -> Tensor:
        return self.embedding.embed(ids, arena).add_(self.tag, alpha=len(self.tag) ** 0.5)

    def backward(self, ids: Tensor, grad: Tensor) -> None:
        self.tag_grad.add_(grad.sum(0), alpha=len(self.tag) ** 0.5)
        self.embedding.backward(ids, grad)


@dataclass(frozen=True)
class DistributedEmbedding:
    """An embedding table that is sharded over the ranks.

    Transient: the rows of a few exchange rounds, outside the arena.
    """

    shard: Shard

    def embed(self, ids: Tensor, arena: Arena) -> Tensor:
        out = arena.take(len(ids), self.shard.weight.shape[1])
        for span in spans(len(out), rows_in_a_round(out)):
            rows, places = torch.unique(ids[span], return_inverse=True)
            torch.index_select(self.shard.fetch(rows), 0, places, out=out[span])
        return out.mul_(out.shape[1] ** 0.5)

    def backward(self, ids: Tensor, grad: Tensor) -> None:
        dim = grad.shape[1]
        for span in spans(len(grad), rows_in_a_round(grad)):
            rows, places = torch.unique(ids[span], return_inverse=True)
            sums = add_rows_(grad.new_zeros(len(rows), dim), places, grad[span], gain=dim**0.5)
            self.shard.send(rows, sums)
