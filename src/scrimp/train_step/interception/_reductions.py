"""Finding out what a mean averages over, by watching how it is computed."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_DIVISIONS = {"__truediv__", "div"}
_MEANS = {"mean", "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"}
_MEANS |= {"binary_cross_entropy", "binary_cross_entropy_with_logits"}
# A mean is still one over the same terms after these, if any other operand is a plain number.
_KEEPING = {"detach", "clone", "cpu", "float", "double", "to", "neg", "mul", "__mul__", "__rmul__"}
_KEEPING |= _DIVISIONS

Terms = Tensor | int


class Reductions(TorchFunctionMode):
    """A record of the means that the code inside it takes. What it finds still needs checking."""

    def __init__(self) -> None:
        super().__init__()
        self.treats_classes_apart = False  # by weighting them, or by ignoring a real one
        self._labels: Tensor | None = None  # the count of the first mean cross-entropy
        # Each holds the object whose id is its key, so that no other can get that id.
        self._terms: dict[int, tuple[Tensor, Terms]] = {}
        self._sources: dict[int, tuple[float, Tensor]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        terms: Terms | None = None
        if (func is F.cross_entropy or func is F.nll_loss) and not args[1].is_floating_point():
            terms = self._counted_labels(args[1], kwargs)
        elif name == "item" and isinstance(result, float):
            self._sources[id(result)] = result, args[0]
        elif isinstance(result, Tensor) and not result.dim() and args:
            terms = self._terms_of(name, args, kwargs)
        if terms is not None:
            self._terms[id(result)] = result, terms
        return result

    def terms_in(self, mean: Tensor | None, *, or_else: Terms) -> Terms:
        """Return the likely denominator of `mean`."""
        if id(mean) in self._terms:
            return self._terms[id(mean)][1]
        return or_else if self._labels is None else self._labels

    def source_of(self, number: Any) -> Any:
        """Return the tensor whose `item` gave this number, or else the number."""
        return self._sources.get(id(number), (None, number))[1]

    def _counted_labels(self, targets: Tensor, options: dict[str, Any]) -> Tensor | None:
        weights = options["weight"]
        self.treats_classes_apart |= weights is not None or options["ignore_index"] >= 0
        if options["reduction"] != "mean":
            return None
        counted = targets != options["ignore_index"]
        shares = counted if weights is None else weights[targets * counted] * counted
        count: Tensor = shares.sum().detach()
        if self._labels is None:
            self._labels = count
        return count

    def _terms_of(self, name: str, args: Any, kwargs: dict[str, Any]) -> Terms | None:
        other = args[1] if len(args) > 1 else None
        if name in _MEANS and kwargs.get("reduction", "mean") == "mean":
            return int(args[0].numel())
        if name in _DIVISIONS and isinstance(other, Tensor) and not other.requires_grad:
            return other
        if name in _KEEPING and not torch.is_tensor(other) and id(args[0]) in self._terms:
            return self._terms[id(args[0])][1]
        return None
