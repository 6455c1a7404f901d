"""Predicting any torch optimizer's memory by stepping a copy of it on fake weights."""

import inspect
import warnings
from collections import OrderedDict, defaultdict
from typing import NamedTuple

from torch import Tensor
from torch.optim import LBFGS, Optimizer

from scrimp.memory._devices import Device
from scrimp.train_step._precision import MASTER, exact_bytes, exact_dtype, is_half
from scrimp.train_step.probing._fake_tensors import Outgrown, Shapes
from scrimp.train_step.probing._probe import Probe
from scrimp.utils._pytree import batch_bytes, map_tensors

_ADAM_STATES = 2
_ADAM_TEMPORARIES = 3  # tensors of a weight's size
_LBFGS_TEMPORARIES = 8  # flat vectors of all the weights, with room for a line search's


class OptimizerCost(NamedTuple):
    """The memory that an optimizer needs."""

    state_bytes: int  # the state after a step, including any that exists already
    step_bytes: int  # temporary memory during a step, in addition to the state


def trained_by(optimizer: Optimizer) -> list[Tensor]:
    """Return the optimizer's parameters that require gradients."""
    return [w for group in optimizer.param_groups for w in group["params"] if w.requires_grad]


def held_bytes(optimizer: Optimizer) -> int:
    """Return the bytes of state that the optimizer already holds."""
    return batch_bytes(list(optimizer.state.values()))


def needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def optimizer_cost(optimizer: Optimizer, device: Device) -> OptimizerCost:
    """Predict the optimizer's memory without changing the optimizer or its weights."""
    state_bytes, step_bytes = _cost_in_fp32(optimizer, device)
    masters = sum(exact_bytes(weight) for weight in trained_by(optimizer) if is_half(weight))
    return OptimizerCost(state_bytes + masters, step_bytes)


def _cost_in_fp32(optimizer: Optimizer, device: Device) -> OptimizerCost:
    sizes = [exact_bytes(weight) for weight in trained_by(optimizer)]
    if isinstance(optimizer, LBFGS):
        # It keeps two vectors for each step of its history, the direction and the last gradient.
        vectors = 2 * optimizer.param_groups[0]["history_size"] + 2
        return OptimizerCost(vectors * sum(sizes), _LBFGS_TEMPORARIES * sum(sizes))
    largest = max(sizes, default=0)
    probe = Probe(0, 0, device, Shapes(), fake_bytes=largest)
    try:
        if not probe.sees_everything:
            raise NotImplementedError
        twin = _twin(optimizer, probe)
        with warnings.catch_warnings(action="ignore"), probe.watch():
            for _ in range(2):  # only the second step starts with all the state allocated
                type(optimizer).step(twin)
    except (Exception, Outgrown):  # it may need sparse gradients or a closure; assume Adam
        return OptimizerCost(_ADAM_STATES * sum(sizes), _ADAM_TEMPORARIES * largest)
    return OptimizerCost(held_bytes(twin), probe.cost_bytes - probe.live_bytes)


def bare_copy(optimizer: Optimizer) -> Optimizer:
    """Return an optimizer of the same kind and defaults, with no weights, state or hooks."""
    twin = object.__new__(type(optimizer))
    for name, value in vars(optimizer).items():
        if name != "step":  # a scheduler's wrapper, which is bound to the real optimizer
            vars(twin)[name] = OrderedDict() if name.endswith("_hooks") else value
    twin.state = defaultdict(dict)
    twin.param_groups = []
    return twin


def _twin(optimizer: Optimizer, probe: Probe) -> Optimizer:
    """Return a copy of the optimizer with fake weights, gradients and state, and no hooks."""

    def fake(tensor: Tensor) -> Tensor:
        if not tensor.dim():  # a step counter, which stays on its own device
            return tensor.detach().to(exact_dtype(tensor), copy=True)
        return probe.fakes.twin(tensor, dtype=exact_dtype(tensor))

    twin = bare_copy(optimizer)
    if any(isinstance(value, Optimizer) for value in vars(twin).values()):
        raise NotImplementedError  # the copy would step the real optimizer that it wraps
    for group in optimizer.param_groups:
        twins = []
        for weight in group["params"]:
            if weight.requires_grad:
                stand_in = fake(weight).requires_grad_()
                stand_in.grad = fake(weight)
                state = {k: v for k, v in optimizer.state.get(weight, {}).items() if k != MASTER}
                twin.state[stand_in] = map_tensors(state, fake)
                twins.append(stand_in)
        twin.param_groups.append(group | {"params": twins})
    return twin
