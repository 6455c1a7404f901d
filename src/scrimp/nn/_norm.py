"""Layer normalisation with a bounded footprint."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from scrimp.nn._aten import layer_norm_backward
from scrimp.nn._compute import Compute
from scrimp.nn._geometry import spans
from scrimp.nn._weights import Weight

_EPS = 1e-5
_CHUNK_ELEMENTS = {"cpu": 2**17, "cuda": 2**22}


@dataclass(frozen=True)
class LayerNorm:
    """Equals `F.layer_norm`. Keeps: nothing.

    Transient: one chunk outside the stack, since torch's kernels allocate their own results.
    """

    scale: Weight
    shift: Weight

    def forward(self, x: Tensor, compute: Compute) -> Tensor:
        """The normalised rows of `x`, ready for a matrix product."""
        out = compute.take(*x.shape)
        scale, shift = self.scale.value, self.shift.value
        for rows in _chunks(x):
            out[rows] = F.layer_norm(x[rows], scale.shape, scale, shift, _EPS)
        return out

    def backward(self, grad: Tensor, x: Tensor, x_grad: Tensor) -> None:
        """Add the gradient of `x` to `x_grad`, and the parameters' to their own."""
        for rows in _chunks(x):
            of_x, of_scale, of_shift = layer_norm_backward(
                grad[rows].float(), x[rows], self.scale.value, self.shift.value, _EPS
            )
            x_grad[rows].add_(of_x)
            self.scale.grad.add_(of_scale)
            self.shift.grad.add_(of_shift)


def _chunks(x: Tensor) -> Iterator[slice]:
    return spans(len(x), max(1, _CHUNK_ELEMENTS[x.device.type] // x.shape[1]))
