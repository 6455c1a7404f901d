"""A model's parameters, as views of a few flat buffers."""

import math
from collections.abc import Collection, Mapping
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
        narrowed: Collection[str],
    ) -> None:
        """Products read the `narrowed` weights, which must come first, in `operand_dtype`."""
        self._shapes = shapes
        count = sum(map(math.prod, shapes.values()))
        self.values = torch.empty(count, dtype=torch.float32, device=device)
        self.grads = self.values.new_zeros(count if trainable else 0)
        copied = {} if operand_dtype == torch.float32 else {n: shapes[n] for n in narrowed}
        assert list(copied) == list(shapes)[: len(copied)]
        self._copies = self.values.new_empty(
            sum(map(math.prod, copied.values())), dtype=operand_dtype
        )
        operands = _views(self._copies, copied)
        grads = self.named(self.grads) if trainable else {}
        self._weights = {
            name: Weight(value, operands.get(name, value), grads.get(name, self.grads))
            for name, value in self.named(self.values).items()
        }

    def __getitem__(self, name: str) -> Weight:
        return self._weights[name]

    def named(self, flat: Tensor) -> dict[str, Tensor]:
        """View any buffer with one element for each parameter under the parameters' names."""
        return _views(flat, self._shapes)

    def refresh_operands(self) -> None:
        """Call after the values change: weights are cast once an update, not once a product."""
        self._copies.copy_(self.values[: len(self._copies)])


def _views(flat: Tensor, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Tensor]:
    parts = torch.split(flat, [math.prod(shape) for shape in shapes.values()])
    return {
        name: part.view(shape) for (name, shape), part in zip(shapes.items(), parts, strict=True)
    }
