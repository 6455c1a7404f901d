"""The interface that the engine calls, and the parts that all architectures share."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor

from scrimp.data._corpus import Batch
from scrimp.models._spec import LANGUAGE_TAG, Spec
from scrimp.ops._compute import Compute
from scrimp.ops._dropout import KeyedDropout
from scrimp.ops._embeddings import TaggedEmbedding
from scrimp.ops._geometry import spans
from scrimp.ops._loss import ChunkedLoss
from scrimp.ops._weights import Weights
from scrimp.planner._plan import MicroBatch
from scrimp.text._sources import Direction

IGNORE_INDEX = -100  # the label of a padding row
# Takes hidden states and labels, returns each row's loss, and turns the states into their gradient.
Head = Callable[[Tensor, Tensor], Tensor]
_INIT_ELEMENTS = 2**18  # drawn at once, so that no weight is ever in memory twice


class Model(ABC):
    """An encoder-decoder that holds the weights of all translation directions and runs in one."""

    def __init__(self, spec: Spec, weights: Weights) -> None:
        self.spec = spec
        self.weights = weights
        self._bind()
        self.dtype = self.projection.operand.dtype

    def toward(self, direction: Direction) -> Self:
        """Return a model that shares these weights and translates in `direction`."""
        other = copy.copy(self)
        other.spec = self.spec.toward(direction)
        other._bind()
        return other

    def _bind(self) -> None:
        """Look up the weight that has each role in this direction."""
        spec = self.spec
        weights = self.weights
        self.layers = {role: weights[spec.stored(role)] for role in spec.layer_roles}
        self.projection = weights[spec.stored("tables.output")]
        self.source_embedding = weights.embedding(spec.source_embedding)
        self.target_embedding = weights.embedding(spec.target_embedding)
        if LANGUAGE_TAG in spec.roles:
            tag = weights[spec.stored(LANGUAGE_TAG)]
            self.target_embedding = TaggedEmbedding(self.target_embedding, tag.value, tag.grad)

    def score(self, batch: Batch, compute: Compute, micro_batch: MicroBatch) -> Tensor:
        """Return the summed cross-entropy of the targets."""
        loss = ChunkedLoss(self.projection, None, 0.0, IGNORE_INDEX, micro_batch.loss_rows)
        with compute.arena.frame():
            return loss(*self._infer(batch, compute), compute).double().sum()

    def add_gradients(
        self,
        batch: Batch,
        compute: Compute,
        micro_batch: MicroBatch,
        dropout: KeyedDropout | None,
        smoothing: float,
        scale: float,
    ) -> Tensor:
        """Return the summed loss, and accumulate the gradients of `scale` times that loss."""
        loss = ChunkedLoss(self.projection, None, smoothing, IGNORE_INDEX, micro_batch.loss_rows)

        def head(hidden: Tensor, labels: Tensor) -> Tensor:
            scales = hidden.new_full((len(hidden),), scale, dtype=torch.float32)
            return loss(hidden, labels, compute, scales, hidden_grad=hidden)

        with compute.arena.frame():
            return self._train(batch, compute, dropout, micro_batch.recomputed, head).double().sum()

    @abstractmethod
    def _infer(self, batch: Batch, compute: Compute) -> tuple[Tensor, Tensor]:
        """Return the input of the output projection, and the label of each of its rows."""

    @abstractmethod
    def _train(
        self, batch: Batch, compute: Compute, dropout: KeyedDropout | None, blocks: int, head: Head
    ) -> Tensor:
        """Run the forward pass, `head` and the backward pass, and return the head's losses.

        The first `blocks` blocks use activation checkpointing.
        """

    def initialise(self, seed: int) -> None:
        """Draw the weights on the CPU, so that a seed gives the same weights on every device."""
        generator = torch.Generator().manual_seed(seed)
        for name, shape in self.weights.shapes.items():
            is_embedding = name.startswith("tables")
            if len(shape) == 1 and not is_embedding:
                self.weights[name].value.fill_(1 if ".scale" in name else 0)
                continue
            # All weights but the embeddings follow Glorot and Bengio (2010).
            variance = 1 / self.spec.dim if is_embedding else 2 / sum(shape)
            bound = math.sqrt(3 * variance)
            for span in spans(math.prod(shape), _INIT_ELEMENTS):
                drawn = torch.empty(span.stop - span.start, dtype=torch.float32, device="cpu")
                drawn.uniform_(-bound, bound, generator=generator)
                self.weights.write(name, span.start, drawn)
        self.weights.refresh_operands()

    def log_probabilities(self, hidden: Tensor, live: int, compute: Compute) -> Tensor:
        """Return the log-probabilities over the vocabulary for the first `live` rows."""
        logits = compute.arena.cast(compute.linear(hidden, self.projection)[:live], torch.float32)
        return torch.log_softmax(logits, 1, out=logits)
