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
READS = ("tolist", "numpy", "__array__")
_HALF_PRECISION = (torch.bfloat16, torch.float16)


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

    def note_dropout(self) -> None:
        self.has_dropout = True

    def note_instance_norm(self) -> None:
        self.has_instance_norm = True

    def note_dependence_on_values(self) -> None:
        """Rows of one shape may differ in cost, because their values or a draw choose a size."""
        self.depends_on_values = True

    def note_half_precision(self) -> None:
        self.has_half_precision = True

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
        if func is F.instance_norm:
            self._traits.note_instance_norm()
        self._guard.before(func, args, kwargs)
        result = self._result(func, args, kwargs)
        may_choose_a_size = name in READS or (name in DRAWS and result.numel() == 1)
        if may_choose_a_size and not is_from_a_library():
            self._traits.note_dependence_on_values()
        if isinstance(result, Tensor) and result.dtype in _HALF_PRECISION:
            self._traits.note_half_precision()
        self._checks.note(result, args[0] if args else None)
        return result

    def _result(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Make the call in its keyed form, or in its leaner form, or else as it is."""
        if is_in_a_transform():  # torch.func cannot run the autograd Functions that replace calls
            return func(*args, **kwargs)
        hides_dropout = (
            func is F.multi_head_attention_forward and dropout_rate(func, args, kwargs) != 0
        )
        if hides_dropout:
            inner = transparent(func)
            if inner is not None:
                with self:
                    return inner(*args, **kwargs)
        result = self._noise.call(func, args, kwargs)
        if result is not None:
            self._traits.note_dropout()
            self.path = hash((self.path, "with dropout"))
            return result
        result = self._in_place.call(func, args, kwargs)
        if result is not None:
            return result
        asks_for_gradients = func is torch.autograd.grad or func is Tensor.backward
        if asks_for_gradients:
            with self._in_place.returning_gradients():
                return func(*args, **kwargs)
        return func(*args, **kwargs)
