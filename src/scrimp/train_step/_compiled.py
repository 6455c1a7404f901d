"""Recognising code that `torch.compile` has compiled."""

import sys

from torch import nn

_MARK = "_torchdynamo_orig_callable"


def has_compiled_code(module: nn.Module, loss_function: object) -> bool:
    if "torch._dynamo" not in sys.modules:  # without which nothing can have been compiled
        return False
    return any(map(_is_compiled, [*module.modules(), loss_function]))


def _is_compiled(part: object) -> bool:
    """`torch.compile` marks a function or a module, and `Module.compile` keeps such a function."""
    attributes = getattr(part, "__dict__", {})
    functions = filter(callable, [part, *attributes.values()])
    return any(_MARK in getattr(function, "__dict__", ()) for function in functions)
