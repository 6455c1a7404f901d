"""Loading an optimizer's state, into memory or to where it will be offloaded."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from scrimp.errors import InputError
from scrimp.memory._ledger import Ledger
from scrimp.train_step._runner import BatchRunner
from scrimp.train_step.offloading._offloader import Offloader
from scrimp.train_step.probing._optimizer_cost import held_bytes
from scrimp.train_step.saving._mapped_copies import unmapped
from scrimp.train_step.stepping._masters import keep_precision_on_load
from scrimp.utils._pytree import batch_bytes, tensors_in

_WORKING_SHARE = 0.2  # of the budget, left free for the next update to measure its batch in
_COUNTERS = "step", "mu_product"


def check_optimizer_state(
    saved: dict[str, Any], optimizer: Optimizer, runner: BatchRunner, path: Path
) -> None:
    """Raise unless the `saved` state dict can be loaded exactly, and inside the budget."""
    saved_sizes = [len(group["params"]) for group in saved["param_groups"]]
    own_sizes = [len(group["params"]) for group in optimizer.param_groups]
    if saved_sizes != own_sizes:
        raise InputError(
            f"{path} has groups of {saved_sizes} weights, but this optimizer's have {own_sizes}. "
            "Build the optimizer as it was when it was saved."
        )
    budget = runner.budget
    if budget.offloader:
        return
    profile = budget.device.profile
    parts = {
        "runtime": budget.device.held_bytes() - held_bytes(optimizer),
        "optimizer": batch_bytes(saved["state"]),
    }
    ledger = Ledger(budget.nbytes, profile, parts).with_reserve()
    if not ledger.fits:
        advice = "An update needs more. With offload=, a folder on a disk, both need less."
        raise ledger.refusal("Loading the optimizer's state", advice, margin=profile.retry_margin)


def make_room_to_load(
    runner: BatchRunner, optimizer: Optimizer | None = None, saved: Any = None
) -> None:
    """Drop the optimizer's state. Move the weights to where they can be written in the budget."""
    runner.drop_gradients()
    states: dict[object, int] = {}
    if optimizer:
        optimizer.state.clear()
        states = {weight: batch_bytes(state) for weight, _, state in _by_weight(saved, optimizer)}
        if runner.budget.offloader:
            runner.budget.offloader.adopt_state_of(optimizer)
    runner.make_room(int(_WORKING_SHARE * runner.budget.nbytes), states)


def load_optimizer_state(saved: dict[str, Any], optimizer: Optimizer, runner: BatchRunner) -> None:
    """Load a state dict whose tensors are mapped from a file, after `make_room_to_load`."""
    store = runner.store
    offloader = runner.budget.offloader
    keep_precision_on_load(optimizer)
    if offloader is None:
        optimizer.load_state_dict(unmapped(saved, store))
        return
    # torch would convert each tensor whole, to its weight's device and type.
    optimizer.load_state_dict(unmapped(saved | {"state": {}}, store))
    away = offloader.placement.weights_of("optimizer")
    with store.checkpoints.including(tensors_in(saved)):
        for weight, group, state in _by_weight(saved, optimizer):
            optimizer.state[weight] = {
                name: _placed(name, value, weight, group, offloader, weight in away)
                for name, value in state.items()
            }


def _placed(
    name: str, value: Any, weight: Tensor, group: dict[str, Any], offloader: Offloader, away: bool
) -> Any:
    if not isinstance(value, Tensor):
        return value
    if away and value.shape == weight.shape:
        return offloader.store.copy(offloader.empty(value.shape, value.dtype), value)
    # torch keeps its counters on the host, unless the whole step runs on the device.
    steps_on_device = group.get("fused") or group.get("capturable")
    stays_on_host = name in _COUNTERS and not steps_on_device
    copy = torch.empty_like(value, device="cpu" if stays_on_host else offloader.store.device.torch)
    return copy.copy_(offloader.store.on_host(value))


def _by_weight(
    saved: dict[str, Any], optimizer: Optimizer
) -> Iterator[tuple[Tensor, dict[str, Any], dict[str, Any]]]:
    """Yield each weight that has any saved state, with its group and that state."""
    for old, group in zip(saved["param_groups"], optimizer.param_groups, strict=True):
        for number, weight in zip(old["params"], group["params"], strict=True):
            if number in saved["state"]:
                yield weight, group, saved["state"][number]
