"""Stepping half-precision weights through fp32 master weights, with any optimizer.

A step of 1e-5 is less than half the distance between most bf16 numbers, so on its own it is lost.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.optim import Optimizer

from scrimp.memory._windows import windows
from scrimp.train_step._precision import MASTER, is_half
from scrimp.train_step.probing._optimizer_cost import trained_by
from scrimp.train_step.stepping._around import around_step
from scrimp.utils._pytree import map_tensors

_keeping_precision: WeakSet[Optimizer] = WeakSet()


def with_masters(optimizer: Optimizer) -> ExitStack:
    """Return a context in which `optimizer.step()` sees each half-precision weight in fp32."""
    if not any(map(is_half, trained_by(optimizer))):
        return ExitStack()
    return around_step(optimizer, partial(_masters_in_place, optimizer))


def keep_precision_on_load(optimizer: Optimizer) -> None:
    """Stop `optimizer.load_state_dict` from rounding a weight's state to the weight's own type."""
    if optimizer in _keeping_precision:
        return
    _keeping_precision.add(optimizer)
    waiting: dict[Tensor, dict[str, Any]] = {}

    def set_aside(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        numbers = (number for group in saved["param_groups"] for number in group["params"])
        weights = (weight for group in optimizer.param_groups for weight in group["params"])
        states = dict(saved["state"])
        waiting.clear()
        for number, weight in zip(numbers, weights, strict=False):
            if is_half(weight) and MASTER in states.get(number, ()):
                waiting[weight] = states[number]
                # Single numbers still go through torch, as optimizers check them on loading.
                items = states[number].items()
                states[number] = {k: v for k, v in items if not getattr(v, "ndim", 0)}
        return saved | {"state": states}

    def put_back(optimizer: Optimizer) -> None:
        while waiting:
            weight, state = waiting.popitem()
            moved = map_tensors(state, partial(_beside, weight))
            if "step" in moved:  # torch knows on which device that one belongs
                moved["step"] = optimizer.state[weight]["step"]
            optimizer.state[weight] = moved

    optimizer.register_load_state_dict_pre_hook(set_aside)
    optimizer.register_load_state_dict_post_hook(put_back)


@contextmanager
def _masters_in_place(optimizer: Optimizer) -> Iterator[None]:
    """Each parameter stays the same object, so the optimizer finds its state under it."""
    halves: dict[Tensor, Tensor] = {}
    try:
        for weight in trained_by(optimizer):
            if is_half(weight) and weight.grad is not None:
                state = optimizer.state[weight]
                # An optimizer takes an empty state as its sign to make one.
                master = _master_of(weight.detach(), state.pop(MASTER, None))
                state.update(
                    {name: value.float() for name, value in state.items() if is_half(value)}
                )
                halves[weight] = weight.data
                weight.data = master
        yield
    finally:
        for weight, half in halves.items():
            optimizer.state[weight][MASTER] = weight.data
            weight.data = half.copy_(weight.data)


def _master_of(half: Tensor, master: Tensor | None) -> Tensor:
    """Return a weight's master, with any element that the user has changed since the last step."""
    if master is None:
        return half.float()
    master = master.float()  # a `load_state_dict` from before scrimp was there has rounded it
    pairs: Iterable[tuple[Tensor, Tensor]] = [(half, master)]
    if half.is_contiguous() and master.is_contiguous():  # so that the temporaries stay small
        pairs = zip(windows(half), windows(master), strict=True)
    for values, exact in pairs:
        torch.where(exact.to(half.dtype) == values, exact, values.float(), out=exact)
    return master


def _beside(weight: Tensor, state: Tensor) -> Tensor:
    """Move a part of a weight's state to its device, unless that part is a counter."""
    is_counter = state.dim() == 0 and weight.dim() > 0
    return state if is_counter else state.to(weight.device)
