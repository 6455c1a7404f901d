"""Whose code made the torch call that a mode is looking at."""

import sys
from collections.abc import Hashable
from types import FrameType

# Modules that only pass a call on to a mode, or are one.
_PASSING_ON = (
    "scrimp.memory._tracking",
    "scrimp.recompute._capture",
    "scrimp.train_step.caching._deferring",
    "scrimp.train_step.interception._calls",
    "scrimp.train_step.interception._reductions",
    "scrimp.train_step.offloading._streamed_calls",
    "scrimp.train_step.restoring._values",
    "scrimp.train_step.tracing.",
    "torch._ops",
    "torch._tensor",
    "torch.overrides",
    "torch.utils._",
)
# These look at a batch's values to check them or to take a shortcut, such as leaving out a mask
# that hides nothing. What they find does not change a row's result.
_LIBRARIES = {"accelerate", "peft", "scrimp", "torch", "torchmetrics", "transformers"}


def is_from_a_library() -> bool:
    """Return whether the running call was made by one of the libraries that models are built of."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_PASSING_ON):
        frame = frame.f_back
    return is_a_library(frame.f_globals.get("__name__", ""))


def users_place() -> Hashable:
    """Return the line of the user's own code that is running."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back and is_a_library(frame.f_globals.get("__name__", "")):
        frame = frame.f_back
    return frame.f_code, frame.f_lineno


def is_a_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES
