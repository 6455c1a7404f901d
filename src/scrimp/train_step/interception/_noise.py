"""Telling a model's dropout from its other random draws, and deciding how a pass draws it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from scrimp.memory._devices import Device
from scrimp.train_step.interception._keyed_dropout import RowDropout, drawn_number
from scrimp.train_step.restoring._snapshot import replaced

_LAYERS = F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout
# Where each function that applies dropout takes its rate: the position, and the keyword.
_RATES: dict[Any, tuple[int, str]] = {
    **dict.fromkeys((*_LAYERS, torch.dropout, torch.dropout_), (1, "p")),
    F.scaled_dot_product_attention: (4, "dropout_p"),
    F.multi_head_attention_forward: (10, "dropout_p"),
}


@dataclass(frozen=True)
class Noise:
    """How one pass draws its dropout masks. With no field set, they come from the usual generators.

    Attributes:
        off: Draw none.
        stream: Draw them apart from the model's other draws, differently for each `stream`. Every
            micro-batch can then start from the same random state, and share what is drawn once a
            batch, without sharing its masks.
        keyed: Derive them from the update and the row.
    """

    device: Device
    off: bool = False
    stream: int | None = None
    keyed: RowDropout | None = None

    def call(self, run: Callable[..., Any], func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Make a call that `applies_dropout`, through `run(func, args, kwargs)`."""
        if self.off:
            position, keyword = _RATES[func]
            if position < len(args):
                return func(*args[:position], 0.0, *args[position + 1 :], **kwargs)
            return func(*args, **kwargs | {keyword: 0.0})
        if self.keyed and (result := self.keyed.call(func, args, kwargs)) is not None:
            return result
        return self._apart(run, func, args, kwargs)

    @contextmanager
    def applied_to(self, model: nn.Module) -> Iterator[None]:
        """Cover the modules that draw their masks without calling a dropout function."""
        with ExitStack() as stack:
            for module in model.modules() if self.off or self.stream is not None else ():
                is_recurrent = isinstance(module, nn.RNNBase) and module.dropout > 0
                if not (is_recurrent or _is_stochastic_depth(module)):
                    continue
                if self.off:
                    change = ("dropout", 0.0) if is_recurrent else ("training", False)
                    stack.enter_context(replaced(module, *change))
                else:
                    forward = partial(self._apart, module.forward)
                    stack.enter_context(replaced(module, "forward", forward))
            yield

    def _apart(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.stream is None:
            return function(*args, **kwargs)
        seed = drawn_number() + self.stream
        state = self.device.random_state()
        self.device.seed(seed)
        try:
            return function(*args, **kwargs)
        finally:
            self.device.set_random_state(state)


def applies_dropout(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if (place := _RATES.get(func)) is None:
        return False
    rate = args[place[0]] if place[0] < len(args) else kwargs.get(place[1], 0)
    is_builtin = func is torch.dropout or func is torch.dropout_
    training = (*args, kwargs.get("train"))[2] if is_builtin else kwargs.get("training", True)
    return bool(rate and training)


@cache
def transparent(func: FunctionType) -> FunctionType | None:
    """Return a copy of one of torch's Python functions, whose inner calls a mode can see.

    The original hands itself to the active mode as a whole. Return None if it has changed so that
    this cannot be turned off.
    """
    if "has_torch_function" not in func.__code__.co_names:
        return None
    namespace = func.__globals__ | {"has_torch_function": lambda _: False}
    return FunctionType(func.__code__, namespace, func.__name__, func.__defaults__)


def _is_stochastic_depth(module: nn.Module) -> bool:
    """Libraries each have their own, such as `DropPath`, so only the name tells."""
    name = type(module).__name__.lower()
    is_leaf = not any(module.children()) and not type(module).__module__.startswith("torch.nn")
    return is_leaf and ("drop" in name or "stochasticdepth" in name) and "layerdrop" not in name
