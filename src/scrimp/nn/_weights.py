"""A model's parameters, as views of a few flat buffers."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Weight:
    value: Tensor
    operand: Tensor  # what matrix products read: `value` itself, or its bf16 copy
    grad: Tensor  # where gradients are added; empty if none is wanted


class Weights:
    """Named parameters in one buffer, so that an update treats them all in one call."""

    def __init__(
        self,
        shapes: Mapping[str, tuple[int, ...]],
        device: torch.device,
        operand_dtype: torch.dtype,
        *,
        trainable: bool,
    ) -> None:
        self._shapes = shapes
        count = sum(map(math.prod, shapes.values()))
        self.values = torch.empty(count, dtype=torch.float32, device=device)
        self.grads = self.values.new_zeros(count if trainable else 0)
        self.operands = self.values
        if operand_dtype != torch.float32:
            self.operands = torch.empty_like(self.values, dtype=operand_dtype)
        operands = self.named(self.operands)
        grads = self.named(self.grads) if trainable else {}
        self._weights = {
            name: Weight(value, operands[name], grads.get(name, self.grads))
            for name, value in self.named(self.values).items()
        }

    def __getitem__(self, name: str) -> Weight:
        return self._weights[name]

    def named(self, flat: Tensor) -> dict[str, Tensor]:
        """View any buffer with one element for each parameter under the parameters' names."""
        parts = torch.split(flat, [math.prod(shape) for shape in self._shapes.values()])
        return {
            name: part.view(shape)
            for (name, shape), part in zip(self._shapes.items(), parts, strict=True)
        }

    def refresh_operands(self) -> None:
        """Call after the values change: weights are cast once an update, not once a product."""
        if self.operands is not self.values:
            self.operands.copy_(self.values)
