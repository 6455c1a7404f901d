"""AdamW on one flat buffer of parameters."""

import math

import torch
from torch import Tensor

_BETAS = (0.9, 0.98)
_EPS = 1e-8
_SLICE = 2**18

# Building any `torch.optim` optimizer imports the compiler, which holds about 100 MiB.
# This private kernel is the one that `AdamW(fused=True)` calls.
_fused_adamw = getattr(torch, "_fused_adamw_", None)


class AdamW:
    """Equals `clip_grad_norm_` followed by `torch.optim.AdamW`. Keeps: two moments."""

    def __init__(
        self, values: Tensor, grads: Tensor, *, weight_decay: float, clip_norm: float
    ) -> None:
        self._values = values
        self._grads = grads
        self._weight_decay = weight_decay
        self._clip_norm = clip_norm
        self.moments = {"exp_avg": torch.zeros_like(values), "exp_avg_sq": torch.zeros_like(values)}
        self.steps = 0

    def step(self, rate: float) -> float:
        """Apply the gradients and return their norm. If that is not finite, nothing changes."""
        norm = self._gradient_norm()
        if not math.isfinite(norm):
            return norm
        if 0 < self._clip_norm < norm:
            self._grads.mul_(self._clip_norm / norm)
        self.steps += 1
        if _fused_adamw is None:
            self._step_in_slices(rate)
            return norm
        _fused_adamw(
            [self._values],
            [self._grads],
            [self.moments["exp_avg"]],
            [self.moments["exp_avg_sq"]],
            [],
            [self._values.new_tensor(self.steps)],
            lr=rate,
            beta1=_BETAS[0],
            beta2=_BETAS[1],
            weight_decay=self._weight_decay,
            eps=_EPS,
            amsgrad=False,
            maximize=False,
        )
        return norm

    def _gradient_norm(self) -> float:
        # In slices, because one fp32 sum over millions of squares loses several digits.
        squares = torch.stack([part.dot(part) for part in torch.split(self._grads, _SLICE)])
        return math.sqrt(squares.double().sum().item())

    def _step_in_slices(self, rate: float) -> None:
        first, second = (1 - beta**self.steps for beta in _BETAS)
        buffers = self._values, self._grads, *self.moments.values()
        for value, grad, mean, square in zip(
            *(torch.split(b, _SLICE) for b in buffers), strict=True
        ):
            mean.lerp_(grad, 1 - _BETAS[0])
            square.mul_(_BETAS[1]).addcmul_(grad, grad, value=1 - _BETAS[1])
            spread = square.div(second).sqrt_().add_(_EPS)
            value.mul_(1 - rate * self._weight_decay).addcdiv_(mean, spread, value=-rate / first)
