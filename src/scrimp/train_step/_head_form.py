"""What a model does to its head's output to make the logits, found by giving it known values."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_TINY = 2.0**-20  # which no cap changes
_HUGE = 2.0**40  # which any cap turns into itself
_WIDEST = 100.0  # of the other values, which show the curve between those
_ROUNDING = 1e-5


class HeadForm(NamedTuple):
    """The logits are `cap · tanh(scale · x / cap)`, or with no cap `scale · x`."""

    scale: float = 1.0
    cap: float | None = None

    @staticmethod
    def trial(shape: Sequence[int], device: torch.device) -> Tensor:
        """Return an output for the head, from whose logits `fitted` tells the form."""
        values = torch.linspace(-_WIDEST, _WIDEST, math.prod(shape), device=device)
        values[:1] = _TINY
        values[1:2] = _HUGE
        return values.view(tuple(shape))

    @staticmethod
    def fitted(given: Tensor, logits: Tensor) -> "HeadForm | None":
        """Return the form that turns a `trial` into these logits, or None if none does."""
        if logits.shape != given.shape:
            return None
        of_tiny, of_huge = logits.flatten()[:2].tolist()
        scale = of_tiny / _TINY
        if math.isclose(scale, 1, rel_tol=_ROUNDING / 10):
            scale = 1.0
        is_capped = 0 < of_huge < scale * _HUGE / 2
        form = HeadForm(scale, of_huge if is_capped else None)
        is_right = torch.allclose(form.applied_to(given.clone()), logits.float(), rtol=_ROUNDING)
        return form if is_right else None

    def applied_to(self, x: Tensor) -> Tensor:
        """Turn a head's output into logits, in place."""
        if self.cap:
            return x.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return x if self.scale == 1 else x.mul_(self.scale)

    def slope(self, logits: Tensor) -> Tensor | float:
        """Return the derivative of each logit by the head's output."""
        if self.cap:
            return (logits / self.cap).square_().neg_().add_(1).mul_(self.scale)
        return self.scale


PLAIN = HeadForm()
