"""Intercepting a model's torch calls, and replacing some with keyed or leaner forms."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from scrimp.memory._operators import is_in_a_transform
from scrimp.train_step.interception._callers import is_from_a_library
from scrimp.train_step.interception._in_place import InPlace
from scrimp.train_step.interception._layouts import Layouts
from scrimp.train_step.interception._noise import DRAWS, Noise, dropout_rate, transparent
from scrimp.train_step.probing._pressure import MemoryChecks
from scrimp.train_step.restoring._values import WriteGuard

BATCH_NORM = "BatchNorm takes its statistics over all of it"
# These give a tensor's values to Python without an operation that a probe would see.
READS = "tolist", "numpy", "__array__"


class CannotSplit(BaseException):
    """A signal that the batch must not be split, with the reason as its argument.

    It is not an `Exception`, so that no model catches it.
    """


class Unproven(CannotSplit):
    """A signal that this batch must stay whole, although a later one may be split."""


@dataclass
class Traits:
    """The properties of a model that its passes have revealed."""

    has_dropout: bool = False
    dropout_layouts: Layouts | None = None  # None until a trace has found them
    has_instance_norm: bool = False
    depends_on_values: bool = False
    has_half_precision: bool = False

    def forget_precision(self) -> None:
        """Let `has_half_precision` describe only the passes that follow."""
        self.has_half_precision = False

    def adopt_dropout_layouts(self, layouts: Layouts) -> None:
        """The first are final. Later traces depend on the budget, and the masks must not."""
        if self.dropout_layouts is None:
            self.dropout_layouts = layouts


class Calls(TorchFunctionMode):
    """A torch function mode that substitutes operations and triggers memory checks.

    Attributes:
        path: A hash of the calls so far. It differs if the model takes another branch.
    """

    def __init__(
        self,
        traits: Traits,
        checks: MemoryChecks,
        noise: Noise,
        guard: WriteGuard,
        *,
        is_split: bool,
    ) -> None:
        super().__init__()
        self._guard = guard
        self._traits = traits
        self._checks = checks
        self._noise = noise
        self._is_split = is_split
        self._in_place = InPlace()
        self.path = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        self.path = hash((self.path, name))
        if func is F.batch_norm and kwargs["training"] and self._is_split:
            raise CannotSplit(BATCH_NORM)
        self._traits.has_instance_norm |= func is F.instance_norm
        self._guard.before(func, args, kwargs)
        result = func(*args, **kwargs) if is_in_a_transform() else self._result(func, args, kwargs)
        may_choose_a_size = name in READS or (name in DRAWS and result.numel() == 1)
        if may_choose_a_size and not is_from_a_library():
            self._traits.depends_on_values = True
        if isinstance(result, Tensor) and result.dtype in (torch.bfloat16, torch.float16):
            self._traits.has_half_precision = True
        self._checks.note(result, args[0] if args else None)
        return result

    def _result(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        hides_dropout = func is F.multi_head_attention_forward and dropout_rate(func, args, kwargs)
        if hides_dropout and (inner := transparent(func)):
            with self:
                return inner(*args, **kwargs)
        result = self._noise.call(func, args, kwargs)
        if result is not None:
            self._traits.has_dropout = True
            self.path = hash((self.path, "with dropout"))
            return result
        result = self._in_place.call(func, args, kwargs)
        if result is not None:
            return result
        adds = self._in_place.adds
        self._in_place.adds &= func is not torch.autograd.grad and func is not Tensor.backward
        try:
            return func(*args, **kwargs)
        finally:
            self._in_place.adds = adds
