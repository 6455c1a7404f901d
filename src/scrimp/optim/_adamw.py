"""AdamW on one flat buffer of parameters."""

import torch
from torch import Tensor

from scrimp.checkpoint._saving import Saved
from scrimp.memory._windows import windows
from scrimp.optim._rule import FlatParameters, Zeros

BETAS = (0.9, 0.98)  # those of the original Transformer (Vaswani et al., 2017)
EPS = 1e-8

# Building any `torch.optim` optimizer imports the compiler, which holds about 100 MiB.
# This private kernel is the one that `AdamW(fused=True)` calls.
_fused_adamw = getattr(torch, "_fused_adamw_", None)


class AdamW:
    """The same update as `torch.optim.AdamW`. Each rank keeps its own ZeRO-1 shard of moments."""

    def __init__(self, dense: FlatParameters, zeros: Zeros) -> None:
        self._dense = dense
        count = len(dense.own(dense.values))
        self._moments = {name: zeros(count, torch.float32) for name in ("exp_avg", "exp_avg_sq")}

    def apply(self, rate: float, decay: float, step: int) -> None:
        dense = self._dense
        (mean, square) = self._moments.values()
        values = dense.own(dense.values)
        grads = dense.own(dense.grads)
        if isinstance(mean, Tensor) and isinstance(square, Tensor):
            adamw_(values, grads, mean, square, rate, decay, step)
        else:
            arrays = (windows(array, changing=True) for array in (values, grads, mean, square))
            for value, grad, first, second in zip(*arrays, strict=True):
                adamw_(value, grad, first, second, rate, decay, step)
        dense.ranks.all_gather_(dense.values, dense.shard_sizes)

    def saved(self) -> list[Saved]:
        shapes = self._dense.shapes
        sizes = self._dense.shard_sizes
        return [Saved(shapes, array, sizes).under(name) for name, array in self._moments.items()]


def adamw_(
    value: Tensor, grad: Tensor, mean: Tensor, square: Tensor, rate: float, decay: float, step: int
) -> None:
    """Apply one step of `torch.optim.AdamW` in place. `step` counts from 1."""
    if _fused_adamw is not None:
        _fused_adamw(
            [value],
            [grad],
            [mean],
            [square],
            [],
            [value.new_full((), step)],
            lr=rate,
            beta1=BETAS[0],
            beta2=BETAS[1],
            weight_decay=decay,
            eps=EPS,
            amsgrad=False,
            maximize=False,
        )
        return
    mean_correction = 1 - BETAS[0] ** step
    square_correction = 1 - BETAS[1] ** step
    for v, g, m, s in zip(*map(windows, (value, grad, mean, square)), strict=True):
        m.lerp_(g, 1 - BETAS[0])
        s.mul_(BETAS[1]).addcmul_(g, g, value=1 - BETAS[1])
        spread = s.div(square_correction).sqrt_().add_(EPS)
        v.mul_(1 - rate * decay).addcdiv_(m, spread, value=-rate / mean_correction)
