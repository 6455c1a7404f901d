"""Telling a model's dropout from its other random draws, and keying it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from scrimp.memory._devices import Device
from scrimp.ops._dropout import drawn_number
from scrimp.train_step.interception._keyed_dropout import RowDropout
from scrimp.train_step.interception._recurrent import RNNS, RnnCall
from scrimp.utils._context import PASS_ROWS, setting
from scrimp.utils._patching import replaced

_LAYERS = (
    F.dropout,
    F.dropout1d,
    F.dropout2d,
    F.dropout3d,
    F.alpha_dropout,
    F.feature_alpha_dropout,
)
# Where each function that applies dropout takes its rate: the position, and the keyword.
_RATES: dict[Any, tuple[int, str]] = {
    **dict.fromkeys((*_LAYERS, torch.dropout, torch.dropout_), (1, "p")),
    F.scaled_dot_product_attention: (4, "dropout_p"),
    F.multi_head_attention_forward: (10, "dropout_p"),
}
# The names of the other functions that draw random numbers.
DRAWS = {
    "rand",
    "randn",
    "randint",
    "rand_like",
    "randn_like",
    "randint_like",
    "randperm",
    "bernoulli",
    "bernoulli_",
    "normal",
    "normal_",
    "uniform_",
    "multinomial",
}


class Noise:
    """The random numbers of one pass. Dropout comes from `keyed`, and all else from torch.

    Every micro-batch starts from the same random state, so that all share what is drawn once a
    batch. A split that nobody has checked may also draw for each row. With a `stream`, such numbers
    are drawn apart, differently for each stream, so that micro-batches do not repeat them.
    """

    def __init__(self, device: Device, keyed: RowDropout, stream: int | None = None) -> None:
        self._device = device
        self._stream = stream
        self._order: Tensor | None = None  # of the rows of the packed sequence in an RNN
        self._is_in_stochastic_depth = False
        self.keyed = keyed

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Make a call that draws random numbers. Return None for one that can run as it is."""
        if func in RNNS:
            call = RnnCall.of(args)
            if not call.has_dropout:
                return None
            return self.keyed.recurrent(func, call, self._order)
        rate = dropout_rate(func, args, kwargs)
        if rate:
            result = self.keyed.call(func, args, kwargs, rate)
            if result is None:
                return self._apart(func, args, kwargs)
            return result
        if self._is_in_stochastic_depth:
            return self._kept_paths(func, args, kwargs)
        if self._stream is not None and getattr(func, "__name__", "") in DRAWS:
            result = func(*args, **kwargs)
            may_be_for_each_row = result.numel() > 1
            if may_be_for_each_row:
                return self._apart(func, args, kwargs)
            return result
        return None

    @contextmanager
    def applied_to(self, model: nn.Module) -> Iterator[None]:
        """Cover the modules whose calls alone do not show which masks belong to which row."""
        with ExitStack() as stack:
            for module in model.modules():
                if isinstance(module, nn.RNNBase) and module.dropout > 0:
                    wrapper = self._recurrent
                elif _is_stochastic_depth(module):
                    wrapper = self._stochastic_depth
                else:
                    continue
                stack.enter_context(replaced(module, "forward", partial(wrapper, module.forward)))
            yield

    def _recurrent(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else kwargs.get("input")
        order = x.sorted_indices if isinstance(x, PackedSequence) else None
        with replaced(self, "_order", order), setting(PASS_ROWS, self.keyed.own_rows):
            return forward(*args, **kwargs)

    def _stochastic_depth(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with replaced(self, "_is_in_stochastic_depth", True):
            return forward(*args, **kwargs)

    def _kept_paths(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """Key the two draws with which timm, torchvision and transformers choose rows to skip."""
        if func is torch.rand and "generator" not in kwargs:
            out = torch.empty(*args, **kwargs)
            numbers = self.keyed.uniform(out)
            if numbers is not None:
                return out.copy_(numbers)
        elif func is Tensor.bernoulli_ and len(args) == 2 and not kwargs:
            kept: Tensor = args[0]
            probability = args[1]
            numbers = self.keyed.uniform(kept)
            if numbers is not None:
                return kept.copy_(numbers < probability)
        return None

    def _apart(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Make a call with this stream's own numbers. Return None if there is no stream."""
        if self._stream is None:
            return None
        seed = drawn_number() + self._stream
        state = self._device.random_state()
        self._device.seed(seed)
        try:
            return func(*args, **kwargs)
        finally:
            self._device.set_random_state(state)


def dropout_rate(func: Any, args: Any, kwargs: dict[str, Any]) -> float:
    """Return the rate at which a call drops elements, which is 0 for most."""
    if func not in _RATES:
        return 0
    position, keyword = _RATES[func]
    rate: float = args[position] if position < len(args) else kwargs.get(keyword, 0)
    return rate if _is_training(func, args, kwargs) else 0


def _is_training(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    is_builtin = func is torch.dropout or func is torch.dropout_  # (input, p, train)
    if not is_builtin:
        return bool(kwargs.get("training", True))
    if len(args) > 2:
        return bool(args[2])
    return bool(kwargs.get("train"))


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
    kind = type(module)
    name = kind.__name__.lower()
    is_named_so = ("drop" in name or "stochasticdepth" in name) and "layerdrop" not in name
    if not is_named_so:
        return False
    is_torchs_dropout = kind.__module__.startswith("torch.nn")
    return not is_torchs_dropout and not any(module.children())
