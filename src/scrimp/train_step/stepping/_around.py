"""Running an optimizer's step inside a context, whoever calls it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from torch.optim import Optimizer

from scrimp.train_step.restoring._hooks import run_first


def around_step(
    optimizer: Optimizer, context: Callable[[], AbstractContextManager[object]]
) -> ExitStack:
    """Run each step inside `context()`, until the result is closed.

    The user's hooks stay outside it. So does a closure, in which Lightning runs the whole batch.
    """
    inside = ExitStack()
    is_stepping = False

    def enter() -> None:
        nonlocal is_stepping
        if not is_stepping:  # a subclass's step may call its parent's, which has the hooks too
            inside.enter_context(context())
            is_stepping = True

    def leave(*_: object) -> None:
        nonlocal is_stepping
        is_stepping = False
        inside.close()

    def before(_: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_positional = len(args) > 1  # the first argument is the optimizer
        closure = args[1] if is_positional else kwargs.get("closure")
        if closure is None:
            enter()
            return None

        def outside() -> Any:
            leave()
            loss = closure()
            enter()
            return loss

        if is_positional:
            return (args[0], outside, *args[2:]), kwargs
        return args, kwargs | {"closure": outside}

    def abandon() -> None:
        """A step that fails never reaches its last hook. Its context has to learn of that."""
        inside.__exit__(RuntimeError, RuntimeError("The optimizer's step failed."), None)

    hooks = ExitStack()
    hooks.callback(abandon)
    hooks.enter_context(optimizer.register_step_pre_hook(before))
    run_first(optimizer, hooks.enter_context(optimizer.register_step_post_hook(leave)))
    return hooks
