"""Stepping the user's own optimizer a slice at a time, with fp32 master weights where needed."""

import copy
import inspect
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from scrimp.errors import InputError
from scrimp.memory._growth import GrowthCheck
from scrimp.memory._sizes import MIB
from scrimp.train_step._precision import MASTER, exact_bytes, is_half
from scrimp.train_step.offloading._offloader import Offloader
from scrimp.train_step.probing._optimizer_cost import bare_copy, trained_by
from scrimp.train_step.restoring._hooks import has_step_hooks, run_first

# Each by the package and the class that define its `step`. AdamW's is Adam's.
_ELEMENTWISE = "Adam AdamW SGD RMSprop Adagrad Adamax NAdam RAdam Adadelta Rprop ASGD".split()  # noqa: SIM905
_BY_TENSOR = ("torch", "Adafactor"), ("torch", "Muon"), ("transformers", "Adafactor")
_TEMPORARIES = 6  # tensors of a slice's size in a step, besides the state
_SMALL_TEMPORARIES = 3  # the same for the small weights, which a GPU steps all together
_GROWTH = 16 * MIB  # of freed slices that the allocator may keep
_HOST_READS_AHEAD = 8  # slices; they wait in the page cache


class SlicedStep:
    """The part of `optimizer.step()` that covers offloaded and half-precision weights.

    A copy of the optimizer steps each slice as if it were a weight, so the rule is the user's own.
    """

    def __init__(self, offloader: Offloader, optimizer: Optimizer) -> None:
        step = inspect.unwrap(type(optimizer).step)
        package = step.__module__.partition(".")[0]
        name = step.__qualname__.partition(".")[0]
        self._is_elementwise = package == "torch" and name in _ELEMENTWISE
        if not self._is_elementwise and (package, name) not in _BY_TENSOR:
            raise InputError(
                f"offload= cannot step {type(optimizer).__name__}, which may need all the weights "
                f"at once. Use {', '.join(_ELEMENTWISE)}, Adafactor or Muon."
            )
        self._offloader = offloader
        self._store = offloader.store
        self._optimizer = optimizer
        self._hidden: dict[Tensor, Tensor | None] = {}

    def has_masters(self) -> bool:
        return any(map(is_half, trained_by(self._optimizer)))

    def state_bytes(self) -> dict[Tensor, int]:
        """Return the bytes of state that each trained weight will have."""
        found = {}
        for group in self._optimizer.param_groups:
            weights = [weight for weight in group["params"] if weight.requires_grad]
            if not weights:
                continue
            states = self._states_in(group, weights[0])
            for weight in weights:
                masters = 1 if is_half(weight) else 0
                found[weight] = (states + masters) * exact_bytes(weight)
        return found

    def step_bytes(self) -> int:
        """Return the most temporary memory that a step takes."""
        large = set(self._offloader.weights())
        most = 0
        small_together = 0
        for weight, state in self.state_bytes().items():
            nbytes = state + _TEMPORARIES * exact_bytes(weight)
            if weight not in large:
                small_together += _SMALL_TEMPORARIES * exact_bytes(weight)
            elif self._is_elementwise:
                nbytes = nbytes * self._store.slices(weight)[0].stop // weight.numel()
            most = max(most, nbytes)
        if self._store.device.is_host:
            return most
        return max(2 * most, small_together)  # a GPU holds the next slice too

    def attached(self) -> ExitStack:
        """Make `optimizer.step()` do the whole update, until the result is closed."""
        optimizer = self._optimizer
        if self._offloader.gradients and has_step_hooks(optimizer):
            raise InputError(
                "A pre-hook of the optimizer's step would not see the offloaded gradients. Remove "
                "it, or give a budget that holds them."
            )
        hooks = ExitStack()
        hooks.enter_context(optimizer.register_step_pre_hook(self._before))
        run_first(optimizer, hooks.enter_context(optimizer.register_step_post_hook(self._after)))
        return hooks

    def _before(self, *_: object) -> None:
        """Step the weights that the optimizer cannot, and hide their gradients from it."""
        offloader = self._offloader
        large = set(offloader.weights() if offloader.placement.steps_in_slices else ())
        jobs = [
            (group, weight)
            for group in self._optimizer.param_groups
            for weight in group["params"]
            if weight in large or is_half(weight)
            if weight.grad is not None or offloader.gradients.get(weight)
        ]
        twin = bare_copy(self._optimizer)
        away = offloader.placement.weights_of("optimizer")
        ahead = _HOST_READS_AHEAD if self._store.device.is_host else 1
        started: deque[Callable[[], None]] = deque()
        check = GrowthCheck(self._store.device, _GROWTH)
        with torch.no_grad():
            for group, weight in jobs:
                for step in self._slices(twin, group, weight, weight in large, weight in away):
                    started.append(step)
                    if len(started) > ahead:
                        started.popleft()()
                        check()
            while started:
                started.popleft()()
                check()
        self._store.finish()
        self._hidden = {weight: weight.grad for _, weight in jobs}
        for weight in self._hidden:
            weight.grad = None

    def _after(self, *_: object) -> None:
        while self._hidden:
            weight, grad = self._hidden.popitem()
            weight.grad = grad

    def _slices(
        self, twin: Optimizer, group: dict[str, Any], weight: Tensor, large: bool, away: bool
    ) -> Iterator[Callable[[], None]]:
        """Start to read each slice, and yield a function that steps it."""
        store = self._store
        state = self._optimizer.state[weight]
        in_slices = large and self._is_elementwise
        tensors = dict(self._offloader.states(weight))
        others = {name: value for name, value in state.items() if name not in tensors}
        data = weight.detach()
        grad = weight.grad
        gradient = self._offloader.gradients.get(weight)

        def cut(tensor: Tensor, part: slice) -> Tensor:
            return tensor.view(-1)[part] if in_slices else tensor

        def step(part: slice, pending: dict[str, Any], values: Any, read_grad: Any) -> None:
            own = copy.deepcopy(others) | {name: each() for name, each in pending.items()}
            results = _stepped(twin, group, values(), read_grad(), own)
            stepped = results.pop(None)
            store.write(cut(data, part), stepped)
            for name, value in results.items():
                is_array = isinstance(value, Tensor) and value.dim() > 0
                if not is_array or value.shape != stepped.shape:
                    state[name] = value
                    continue
                if getattr(state.get(name), "dtype", None) != value.dtype:
                    state[name] = self._offloader.empty(weight.shape, value.dtype, offloaded=away)
                store.write(cut(state[name], part), value)

        parts = store.slices(weight) if in_slices else [slice(0, weight.numel())]
        for part in parts:
            pending = {name: store.start_reading(cut(t, part)) for name, t in tensors.items()}
            read_grad: Callable[[], Tensor]
            if gradient is not None:
                read_grad = gradient.start_reading(part)
            else:
                assert grad is not None
                read_grad = partial(cut, grad.contiguous() if in_slices else grad, part)
            yield partial(step, part, pending, store.start_reading(cut(data, part)), read_grad)

    def _states_in(self, group: dict[str, Any], weight: Tensor) -> int:
        """Count the tensors of a weight's size that the optimizer keeps, by stepping a tiny one."""
        held = [name for name, _ in self._offloader.states(weight) if name != MASTER]
        if held:
            return len(held)
        tiny = torch.ones(3, 5, device=self._store.device.torch)
        with torch.no_grad():
            found = _stepped(bare_copy(self._optimizer), group, tiny, tiny.clone(), {})
        del found[None]
        return sum(getattr(value, "shape", None) == tiny.shape for value in found.values())


def _stepped(
    twin: Optimizer, group: dict[str, Any], values: Tensor, grad: Tensor, state: dict[Any, Any]
) -> dict[Any, Any]:
    """Step one tensor. Return its new state, with its new values under None."""
    master = state.pop(MASTER, None)
    has_master = is_half(values)
    if has_master:
        exact = values.float()
        if master is None:
            values = exact
        else:  # the user may have changed a weight since its master was written
            values = master.float().where(master.to(values.dtype) == values, exact)
        state = {name: _widened(value) for name, value in state.items()}
    values = values.detach().requires_grad_()
    if grad.is_sparse:
        values.grad = grad.to(values.dtype)
    else:
        values.grad = grad.to(values).view(values.shape)
    twin.param_groups = [group | {"params": [values]}]
    twin.state = defaultdict(dict)
    twin.state[values] = state
    type(twin).step(twin)
    results: dict[Any, Any] = dict(twin.state.pop(values))
    twin.param_groups = []
    results[None] = values.detach()
    if has_master:
        results[MASTER] = results[None]
    return results


def _widened(value: Any) -> Any:
    return value.float() if is_half(value) else value
