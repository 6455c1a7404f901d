"""What any torch optimizer will allocate, learned by stepping a twin of it on hollow weights."""

import inspect
import warnings
from collections import OrderedDict, defaultdict
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim import LBFGS, Optimizer

from scrimp.memory._devices import Device
from scrimp.train_step.probing._fake_tensors import Shapes
from scrimp.train_step.probing._probe import Probe
from scrimp.utils._pytree import batch_bytes, map_tensors


@dataclass(frozen=True)
class OptimizerCost:
    state_bytes: int  # once it has stepped, with what it holds already
    step_bytes: int  # on top of that, while it steps


def trained_by(optimizer: Optimizer) -> list[Tensor]:
    return [w for group in optimizer.param_groups for w in group["params"] if w.requires_grad]


def held_bytes(optimizer: Optimizer) -> int:
    return batch_bytes(list(optimizer.state.values()))


def needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def optimizer_cost(optimizer: Optimizer, device: Device) -> OptimizerCost:
    sizes = [weight.nbytes for weight in trained_by(optimizer)]
    if isinstance(optimizer, LBFGS):
        history = optimizer.param_groups[0]["history_size"]
        return OptimizerCost((2 * history + 2) * sum(sizes), 8 * sum(sizes))
    probe = Probe(0, 0, device, Shapes())
    try:
        if not probe.sees_everything:
            raise NotImplementedError
        twin = _twin(optimizer, probe)
        with warnings.catch_warnings(action="ignore"), probe.watch():
            for _ in range(2):  # the second step has all the state beside it
                type(optimizer).step(twin)
    except Exception:  # it wants sparse gradients or a closure, say; Adam's needs stand in
        return OptimizerCost(2 * sum(sizes), 3 * max(sizes, default=0))
    return OptimizerCost(held_bytes(twin), probe.cost_bytes - probe.live_bytes)


def _twin(optimizer: Optimizer, probe: Probe) -> Optimizer:
    def fake(tensor: Tensor) -> Tensor:
        if not tensor.dim():  # a count of steps, which stays on its own device
            return tensor.detach().clone()
        return probe.fakes.twin(tensor)

    twin: Any = object.__new__(type(optimizer))
    for name, value in vars(optimizer).items():
        if name != "step":  # a scheduler's wrapper, which is bound to the real one
            vars(twin)[name] = OrderedDict() if name.endswith("_hooks") else value
    if any(isinstance(value, Optimizer) for value in vars(twin).values()):
        raise NotImplementedError  # it would step the real one inside it
    twin.state, twin.param_groups = defaultdict(dict), []
    for group in optimizer.param_groups:
        twins = []
        for weight in (weight for weight in group["params"] if weight.requires_grad):
            twins.append(fake(weight).requires_grad_())
            twins[-1].grad = fake(weight)
            twin.state[twins[-1]] = map_tensors(dict(optimizer.state.get(weight, {})), fake)
        twin.param_groups.append(group | {"params": twins})
    result: Optimizer = twin
    return result
