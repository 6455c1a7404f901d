"""What the engine asks of a model, and the parts that all architectures share."""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from scrimp.memory._stack import Stack
from scrimp.nn._compute import Compute
from scrimp.nn._dropout import KeyedDropout
from scrimp.nn._weights import Weight, Weights
from scrimp.plan._plan import Piece
from scrimp.text._corpus import Batch
from scrimp.translation._spec import Spec

FILLER = -100  # the label of a row that holds no token
_INIT_ELEMENTS = 2**18


def embed(table: Weight, ids: Tensor, stack: Stack) -> Tensor:
    """Rows of the table times √dim, which gives them unit variance at the start."""
    dim = table.value.shape[1]
    return torch.index_select(table.value, 0, ids, out=stack.take(len(ids), dim)).mul_(dim**0.5)


def embed_backward(table: Weight, ids: Tensor, grad: Tensor) -> None:
    """Add to the touched rows only. May overwrite `grad`."""
    gain = grad.shape[1] ** 0.5
    if grad.is_cpu:
        table.grad.index_add_(0, ids, grad, alpha=gain)
    else:  # there, index_add_ sums in whatever order its atomics land
        table.grad.index_put_((ids,), grad.mul_(gain), accumulate=True)


class Model(ABC):
    def __init__(self, spec: Spec, weights: Weights) -> None:
        self.spec = spec
        self.weights = weights
        self.projection = weights[spec.output_table]
        self.dtype = self.projection.operand.dtype

    @abstractmethod
    def score(self, batch: Batch, compute: Compute, piece: Piece) -> Tensor:
        """The summed cross-entropy of the targets."""

    @abstractmethod
    def add_gradients(
        self,
        batch: Batch,
        compute: Compute,
        piece: Piece,
        dropout: KeyedDropout | None,
        smoothing: float,
        scale: float,
    ) -> Tensor:
        """Return the summed loss, and add the gradient of `scale` times it to the weights'."""

    def initialise(self, seed: int) -> None:
        """Draw the weights on the host, so that a seed means the same on every device."""
        generator = torch.Generator().manual_seed(seed)
        for name, value in self.weights.named(self.weights.values).items():
            if value.dim() == 1:
                value.fill_(1 if name.endswith("scale") else 0)
                continue
            # All but the tables follow Glorot and Bengio (2010).
            variance = 1 / self.spec.dim if name.startswith("tables") else 2 / sum(value.shape)
            bound = math.sqrt(3 * variance)
            for part in torch.split(value.view(-1), _INIT_ELEMENTS):
                drawn = torch.empty(len(part), dtype=torch.float32, device="cpu")
                part.copy_(drawn.uniform_(-bound, bound, generator=generator))
        self.weights.refresh_operands()

    def log_probabilities(self, hidden: Tensor, live: int, compute: Compute) -> Tensor:
        """Of each piece, for the first `live` rows."""
        logits = compute.stack.cast(compute.linear(hidden, self.projection)[:live], torch.float32)
        return torch.log_softmax(logits, 1, out=logits)
