"""Layer normalisation in bounded memory."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from scrimp.memory._foreach import foreach_
from scrimp.ops._aten import layer_norm, layer_norm_backward
from scrimp.ops._compute import Compute
from scrimp.ops._geometry import NORM_EPSILON, spans
from scrimp.ops._weights import Weight

_THREAD_ELEMENTS = 160 * 2**10  # half of a core's own cache
_CUDA_ELEMENTS = 2**22


@dataclass(frozen=True)
class LayerNorm:
    """The equivalent of `F.layer_norm`, computed in chunks of rows.

    Keeps: `x`, and two numbers for each row. Transient: two chunks outside the arena, since torch's
    kernels allocate their own results.
    """

    scale: Weight
    shift: Weight

    def forward(self, x: Tensor, compute: Compute, *, transient: bool = False) -> Tensor:
        """Return the normalised rows of `x` in the operand dtype.

        With `transient`, the caller needs the result only briefly, so a result that fits in one
        chunk is not copied to the arena.
        """
        return self.train(x, compute, transient=transient)[0]

    def train(
        self, x: Tensor, compute: Compute, *, transient: bool = False
    ) -> tuple[Tensor, Callable[[Tensor, Tensor], None]]:
        """Return the result of `forward`, and a function for the backward pass.

        That function takes the result's gradient, and adds the gradient of `x` to its second
        argument.
        """
        out = compute.take(*x.shape)
        scale = self.scale.value
        shift = self.shift.value
        kernels = compute.kernels
        if kernels:

            def compiled_backward(grad: Tensor, x_grad: Tensor) -> None:
                add_to = x_grad, self.scale.grad, self.shift.grad
                kernels.layer_norm_backward(grad, x, scale, add_to)

            return kernels.layer_norm(x, scale, shift, out), compiled_backward

        chunks = []
        for rows in _chunks(x):
            part = x[rows]
            normed, moments = layer_norm(part, scale, shift, NORM_EPSILON)
            chunks.append((rows, part, moments))
            if transient and normed.shape == out.shape and normed.dtype == out.dtype:
                out = normed
            else:
                out[rows] = normed

        def backward(grad: Tensor, x_grad: Tensor) -> None:
            for rows, part, moments in chunks:
                grads = layer_norm_backward(grad[rows].float(), part, scale, shift, moments)
                foreach_("add_", [x_grad[rows], self.scale.grad, self.shift.grad], grads)

        return out, backward


def _chunks(x: Tensor) -> Iterator[slice]:
    elements = _THREAD_ELEMENTS * torch.get_num_threads() if x.is_cpu else _CUDA_ELEMENTS
    return spans(x.shape[0], max(1, elements // x.shape[1]))
