"""`torch.autograd.grad` with given output gradients, without the memory cost of importing sympy."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


class _Seed(torch.autograd.Function):
    """A scalar whose gradients with respect to `outputs` are the given `grads`.

    Passing them as `grad_outputs` would import sympy, which holds about 30 MiB.
    """

    @staticmethod
    def forward(ctx: Any, grads: list[Tensor], *outputs: Tensor) -> Tensor:
        ctx.grads = grads
        return outputs[0].new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return (None, *ctx.grads)


def gradients(
    outputs: Sequence[Tensor], grads: Sequence[Tensor | None], inputs: Sequence[Tensor]
) -> list[Tensor | None]:
    """Return each input's gradient, or None if it needs none or does not affect the outputs."""
    seeded_outputs = []
    seeds = []
    for output, grad in zip(outputs, grads, strict=True):
        if grad is not None and output.requires_grad:
            seeded_outputs.append(output)
            seeds.append(grad)
    wanted = [x for x in inputs if x.requires_grad]
    if not seeds or not wanted:
        return [None] * len(inputs)
    with torch.enable_grad():
        seed = _Seed.apply(seeds, *seeded_outputs)  # type: ignore[no-untyped-call]
    found = iter(torch.autograd.grad(seed, wanted, allow_unused=True))
    return [next(found) if x.requires_grad else None for x in inputs]
