"""Finding out what a mean averages over, by watching how it is computed."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_DIVISIONS = {"__truediv__", "div"}
# By default, these average over all the elements of their first argument.
_MEANS = {
    "mean",
    "mse_loss",
    "l1_loss",
    "smooth_l1_loss",
    "huber_loss",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
}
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
            return self._known_terms(mean)
        if self._labels is not None:
            return self._labels
        return or_else

    def source_of(self, number: Any) -> Any:
        """Return the tensor whose `item` gave this number, or else the number."""
        if id(number) not in self._sources:
            return number
        _, source = self._sources[id(number)]
        return source

    def _known_terms(self, mean: Tensor | None) -> Terms:
        _, terms = self._terms[id(mean)]
        return terms

    def _counted_labels(self, targets: Tensor, options: dict[str, Any]) -> Tensor | None:
        """Return what a cross-entropy divides by, or None if it is no mean."""
        weights = options["weight"]
        ignores_a_class = options["ignore_index"] >= 0
        if weights is not None or ignores_a_class:
            self.treats_classes_apart = True
        if options["reduction"] != "mean":
            return None
        counted = targets != options["ignore_index"]
        shares = counted
        if weights is not None:  # an ignored label looks up class 0, and is then masked out
            shares = weights[targets * counted] * counted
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
            return self._known_terms(args[0])
        return None
