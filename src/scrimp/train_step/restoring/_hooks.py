"""The hooks of weights and modules. torch has no public way to list them, so only this file looks.

If its private attributes are missing, every weight and module counts as having hooks that cannot
be suspended.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

_OF_WEIGHTS = "_backward_hooks", "_post_accumulate_grad_hooks"
# Those that a module misses if its forward pass ends early.
_OF_MODULES = "_forward_hooks", "_backward_hooks", "_backward_pre_hooks"
_AROUND_FORWARD = "_forward_hooks", "_forward_pre_hooks"
_LIBRARIES = "accelerate", "peft", "scrimp", "transformers"  # whose hooks keep nothing for a loss


def has_hooks(weight: Tensor) -> bool:
    return any(getattr(weight, name, True) for name in _OF_WEIGHTS)


def watches_output(module: nn.Module) -> bool:
    """Return whether a hook, of the module's own or a global one, needs the module's output."""
    own = (getattr(module, name, True) for name in _OF_MODULES)
    return any(own) or any(global_hooks())


def has_users_forward_hooks(module: nn.Module) -> bool:
    """Return whether a hook of the user's sees what goes into a module, or comes out."""
    if not all(hasattr(module, name) for name in _AROUND_FORWARD):
        return True
    hooks = (hook for name in _AROUND_FORWARD for hook in getattr(module, name).values())
    functions = (getattr(hook, "func", hook) for hook in hooks)  # of a `partial`
    packages = (str(getattr(each, "__module__", "")).partition(".")[0] for each in functions)
    return any(package not in _LIBRARIES for package in packages)


def has_step_hooks(optimizer: object) -> bool:
    """Return whether a hook of the user's is known to run before the optimizer's step."""
    hooks = getattr(optimizer, "_optimizer_step_pre_hooks", {}).values()
    return any(not getattr(hook, "__module__", "").startswith("scrimp.") for hook in hooks)


def run_first(optimizer: object, handle: RemovableHandle) -> None:
    """Move a hook that runs after the optimizer's step ahead of the others, if that is possible."""
    hooks = getattr(optimizer, "_optimizer_step_post_hooks", None)
    if hooks:
        hooks.move_to_end(handle.id, last=False)


def global_hooks() -> list[object]:
    """Return the dicts of the hooks that apply to every module."""
    return [getattr(nn.modules.module, f"_global{name}", True) for name in _OF_MODULES]


@contextmanager
def suspended_hooks(weights: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """Turn off the weights' gradient hooks inside the block. Yield the weights that have any."""
    saved = []  # each dict of hooks, with a copy
    hooked = []
    for weight in dict.fromkeys(weights):
        tables: list[Any] = [getattr(weight, name, None) for name in _OF_WEIGHTS]
        saved += [(hooks, dict(hooks)) for hooks in tables if hooks]
        if any(tables):
            hooked.append(weight)
    for hooks, _ in saved:
        hooks.clear()
    try:
        yield hooked
    finally:
        for hooks, contents in saved:
            hooks.update(contents)


def run_hooks(weights: Iterable[Tensor]) -> None:
    """Send each weight's finished gradient through its hooks, as a plain backward pass would."""
    for weight in weights:
        grad = weight.grad
        if grad is not None:
            weight.grad = None
            torch.autograd.backward([weight], [grad])
