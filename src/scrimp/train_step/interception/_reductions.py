"""Finding out what a mean loss averages over, by watching how it is computed."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_DIVISIONS = Tensor.__truediv__, Tensor.div, torch.div


class Reductions(TorchFunctionMode):
    """A record of the cross-entropies and the scalar divisions of the code inside it."""

    def __init__(self) -> None:
        super().__init__()
        self.treats_classes_apart = False  # by weighting them, or by ignoring a real one
        self._counts: list[Tensor] = []
        self._quotients: list[tuple[Tensor, Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        if (func is F.cross_entropy or func is F.nll_loss) and not args[1].is_floating_point():
            targets, weights = args[1], kwargs["weight"]
            self.treats_classes_apart |= weights is not None or kwargs["ignore_index"] >= 0
            if kwargs["reduction"] == "mean":
                counted = targets != kwargs["ignore_index"]
                shares = counted if weights is None else weights[targets * counted] * counted
                self._counts.append(shares.sum().detach())
        elif func in _DIVISIONS and len(args) == 2 and isinstance(args[1], Tensor):
            is_count = not result.dim() and not args[1].requires_grad
            self._quotients += [(result, args[1])] if is_count else []
        return result

    def terms_in(self, mean: Tensor | None) -> Tensor | None:
        """Return the likely denominator of `mean`, if one was seen. It still needs checking."""
        divisors = (divisor for quotient, divisor in self._quotients if quotient is mean)
        return next(divisors, self._counts[0] if self._counts else None)
