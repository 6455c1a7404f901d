"""A model's parameters, as views of a few flat buffers."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from scrimp.checkpoint._saving import Saved
from scrimp.memory._foreach import foreach_
from scrimp.ops._embeddings import DenseEmbedding, DistributedEmbedding, Embedding
from scrimp.ops._geometry import UPCAST_ELEMENTS, spans
from scrimp.ops._quantising import weight_levels
from scrimp.sparse._shard import Shard


@dataclass(frozen=True)
class Weight:
    """One parameter, with the form that matmuls read and its gradient."""

    value: Tensor
    operand: Tensor  # what matmuls read: `value` itself, or its bf16 copy
    grad: Tensor  # where gradients are added; empty if no gradient is required


class Weights:
    """Named parameters in one buffer, so that the optimizer updates them all in one call."""

    def __init__(
        self,
        shapes: Mapping[str, tuple[int, ...]],
        device: torch.device,
        operand_dtype: torch.dtype,
        mixed_precision: Collection[str],
        shards: Mapping[str, Shard],
        *,
        trainable: bool,
    ) -> None:
        """Allocate the buffers, with a copy in `operand_dtype` of each `mixed_precision` weight.

        The sharded embeddings in `shards` are referenced, not copied.
        """
        self.shapes = shapes
        self.shards = shards
        self.dense_shapes = {name: shape for name, shape in shapes.items() if name not in shards}
        self.values = torch.empty(_count(self.dense_shapes), dtype=torch.float32, device=device)
        self.grads = self.values.new_zeros(len(self.values) if trainable else 0)
        copied = {}
        if operand_dtype != torch.float32:
            copied = {name: shapes[name] for name in mixed_precision}
        operands = _views(self.values.new_empty(_count(copied), dtype=operand_dtype), copied)
        grads = self.named(self.grads) if trainable else {}
        self._weights = {
            name: Weight(value, operands.get(name, value), grads.get(name, self.grads))
            for name, value in self.named(self.values).items()
        }
        self._copied = [self._weights[name] for name in copied]

    def __getitem__(self, name: str) -> Weight:
        return self._weights[name]

    def held_bytes(self) -> tuple[int, int]:
        """Return the bytes of the weights with their bf16 copies, and of the gradients."""
        copies = [weight.operand for weight in self._copied]
        shards = self.shards.values()
        held = sum(t.nbytes for t in (self.values, *copies, *(shard.weight for shard in shards)))
        return held, self.grads.nbytes + sum(shard.gradient.values.nbytes for shard in shards)

    def embedding(self, name: str) -> Embedding:
        """Return the dense or sharded embedding that is stored under `name`."""
        if name in self.shards:
            return DistributedEmbedding(self.shards[name])
        return DenseEmbedding(self[name].value, self[name].grad)

    def named(self, flat: Tensor) -> dict[str, Tensor]:
        """Split a flat buffer with one element for each dense parameter into views by name."""
        return _views(flat, self.dense_shapes)

    def write(self, name: str, start: int, elements: Tensor) -> None:
        """Write `elements` to a weight from flat index `start`, skipping other ranks' parts."""
        shard = self.shards.get(name)
        if shard:
            held = shard.weight.view(-1)
            start -= shard.start * shard.weight.shape[1]
        else:
            held = self[name].value.view(-1)
        target = held[max(0, start) : max(0, start + len(elements))]
        target.copy_(elements[max(0, -start) :][: len(target)])

    def write_rows(self, name: str, rows: Tensor, values: Tensor) -> None:
        """Write `values` to distinct `rows` of an embedding, skipping other ranks' rows."""
        shard = self.shards.get(name)
        if shard:
            held = shard.weight
            rows = rows - shard.start
        else:
            held = self[name].value
        own = (rows >= 0) & (rows < len(held))
        held.index_copy_(0, rows[own].to(held.device), values[own].to(held.device))

    def refresh_operands(self) -> None:
        """Recast the mixed-precision copies. Call this whenever the values have changed.

        The weights are then cast once per update instead of once per matmul.
        """
        foreach_("copy_", [w.operand for w in self._copied], [w.value for w in self._copied])

    def round_to_int8(self) -> None:
        """Round every matrix to the values that its int8 form stands for."""
        for matrix in (w.value for w in self._weights.values() if w.value.dim() == 2):
            for block in spans(len(matrix), max(1, UPCAST_ELEMENTS // matrix.shape[1])):
                torch.mul(*weight_levels(matrix[block]), out=matrix[block])

    def zero_gradients(self) -> None:
        self.grads.zero_()
        for shard in self.shards.values():
            shard.gradient.clear()

    def serve(self) -> None:
        """Answer requests for rows of the sharded embeddings until every rank has finished."""
        if self.shards:
            next(iter(self.shards.values())).finish()

    def saved(self) -> list[Saved]:
        """Return the tensors to save: the dense weights, then each sharded embedding."""
        shards = (shard.saved(name, shard.weight) for name, shard in self.shards.items())
        return [Saved(self.dense_shapes, self.values), *shards]


def _count(shapes: Mapping[str, tuple[int, ...]]) -> int:
    return sum(map(math.prod, shapes.values()))


def _views(flat: Tensor, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Tensor]:
    parts = torch.split(flat, [math.prod(shape) for shape in shapes.values()])
    return {name: part.view(shapes[name]) for name, part in zip(shapes, parts, strict=True)}
