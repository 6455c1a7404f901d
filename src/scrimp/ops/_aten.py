"""Gradient kernels that torch has but does not document, each with a public fallback."""

import torch
import torch.nn.functional as F
from torch import Tensor

Moments = tuple[Tensor, Tensor]  # each row's mean and reciprocal standard deviation

_layer_norm_backward = getattr(torch.ops.aten, "native_layer_norm_backward", None)
_threshold_backward = getattr(torch.ops.aten, "threshold_backward", None)
_layer_norm = getattr(torch, "native_layer_norm", None)


def layer_norm(x: Tensor, scale: Tensor, shift: Tensor, eps: float) -> tuple[Tensor, Moments]:
    """Return `F.layer_norm` of the rows of `x`, and the moments that its backward pass needs."""
    if _layer_norm is not None:
        normed, mean, inverse = _layer_norm(x, scale.shape, scale, shift, eps)
        return normed, (mean, inverse)
    variance, mean = torch.var_mean(x, dim=1, correction=0, keepdim=True)
    return F.layer_norm(x, scale.shape, scale, shift, eps), (mean, variance.add_(eps).rsqrt_())


def layer_norm_backward(
    grad: Tensor, x: Tensor, scale: Tensor, shift: Tensor, moments: Moments
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of `x`, `scale` and `shift`."""
    mean, inverse = moments
    if _layer_norm_backward is not None:
        grads = _layer_norm_backward(grad, x, scale.shape, mean, inverse, scale, shift, [True] * 3)
        return grads[0], grads[1], grads[2]
    unit = (x - mean).mul_(inverse)
    scale_grad = (grad * unit).sum(0)
    x_grad = grad * scale
    along_unit = (x_grad * unit).mean(1, keepdim=True)
    x_grad.sub_(x_grad.mean(1, keepdim=True)).sub_(unit.mul_(along_unit)).mul_(inverse)
    return x_grad, scale_grad, grad.sum(0)


def relu_backward_(grad: Tensor, output: Tensor) -> Tensor:
    """Zero `grad` where the ReLU's `output` is zero. May overwrite `output`."""
    if _threshold_backward is None:
        return grad.mul_(output.sign_())
    _threshold_backward.grad_input(grad, output, 0, grad_input=grad)
    return grad
