"""Intercepting a model's torch calls, and replacing some with forms that need less memory."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from scrimp.train_step.interception._dropout import leaner
from scrimp.train_step.interception._in_place import InPlace
from scrimp.train_step.interception._noise import Noise, applies_dropout, transparent
from scrimp.train_step.probing._pressure import MemoryChecks

BATCH_NORM = "BatchNorm takes its statistics over all of it"


class CannotSplit(BaseException):
    """A signal that the batch must not be split, with the reason as its argument.

    It is not an `Exception`, so that no model catches it.
    """


@dataclass
class Traits:
    """The properties of a model that its passes have revealed."""

    has_dropout: bool = False
    has_instance_norm: bool = False
    depends_on_values: bool = False
    has_half_precision: bool = False


class Calls(TorchFunctionMode):
    """A torch function mode that substitutes leaner operations and triggers memory checks."""

    def __init__(
        self, traits: Traits, checks: MemoryChecks, noise: Noise, *, is_split: bool
    ) -> None:
        super().__init__()
        self._traits, self._checks, self._noise, self._is_split = traits, checks, noise, is_split
        self._in_place = InPlace()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.batch_norm and kwargs["training"] and self._is_split:
            raise CannotSplit(BATCH_NORM)
        self._traits.has_instance_norm |= func is F.instance_norm
        if not applies_dropout(func, args, kwargs):
            result = self._run(func, args, kwargs)
        elif self._noise.keyed and func is F.multi_head_attention_forward and transparent(func):
            with self:
                result = transparent(func)(*args, **kwargs)  # type: ignore[misc]
        else:
            result = self._noise.call(self._run, func, args, kwargs)
        if isinstance(result, Tensor) and result.dtype in (torch.bfloat16, torch.float16):
            self._traits.has_half_precision = True
        self._checks.note(result, args[0] if args else None)
        return result

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = self._in_place.call(func, args, kwargs)
        if result is None and self._is_split:
            result = leaner(func, args, kwargs)
            self._traits.has_dropout |= result is not None
        if result is not None:
            return result
        adds = self._in_place.adds
        self._in_place.adds &= func is not torch.autograd.grad and func is not Tensor.backward
        try:
            return func(*args, **kwargs)
        finally:
            self._in_place.adds = adds
