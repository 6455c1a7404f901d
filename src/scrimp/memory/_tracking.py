"""Counting of the tensor bytes that code holds. No other module uses torch's dispatch modes."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

try:
    from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
except ImportError:
    TorchDispatchMode = None  # type: ignore[assignment,misc]


def can_intercept() -> bool:
    """Return whether `intercepting` sees ATen's operators, in backward too."""
    return TorchDispatchMode is not None


def intercepting(run: Callable[[Any, Any, dict[str, Any]], Any]) -> AbstractContextManager[object]:
    """Return a context in which `run(func, args, kwargs)` takes the place of each operation.

    The fallback, a `TorchFunctionMode`, misses the backward pass and composite ops' internals.
    """
    mode = _mode_class(TorchDispatchMode if can_intercept() else TorchFunctionMode)()
    mode.run = run
    return mode  # type: ignore[no-any-return]


def not_intercepted() -> AbstractContextManager[object]:
    """Return a context whose operations no `intercepting` around it sees."""
    return _disable_current_modes() if can_intercept() else nullcontext()


@cache
def _mode_class(base: type) -> type:
    def call(mode: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return mode.run(func, args, kwargs or {})

    if base is TorchFunctionMode:
        return type("Intercept", (base,), {"__torch_function__": call})
    # By default a mode wraps itself for torch's compiler, whose import takes 100 MiB.
    members = {"__torch_dispatch__": call, "_should_skip_dynamo": lambda: False}
    return type("Intercept", (base,), members)


class TensorTracker:
    """A count of the bytes in storages that were created under `watch` and are still alive."""

    def __init__(self) -> None:
        self.live_bytes = 0
        self.peak_bytes = 0
        self.sees_everything = can_intercept()
        self._known: weakref.WeakSet[Any] = weakref.WeakSet()

    def watch(self) -> AbstractContextManager[object]:
        """Return a context manager that counts the storages which operations create inside it."""

        def observe(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            self._known.update(storages([args, list(kwargs.values())]))
            result = self.run(func, args, kwargs)
            for storage in storages(result):
                self._count(storage)
            return result

        return intercepting(observe)

    def run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run one watched operation. Subclasses override this method to intercept operations."""
        return func(*args, **kwargs)

    def _count(self, storage: torch.UntypedStorage) -> None:
        if storage not in self._known:
            self._known.add(storage)
            self._change(storage.nbytes())
            weakref.finalize(storage, self._change, -storage.nbytes())

    def _change(self, nbytes: int) -> None:
        self.live_bytes += nbytes
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)


def storages(value: object) -> Iterator[torch.UntypedStorage]:
    """Yield the storage of each strided tensor in `value`, descending into tuples and lists."""
    if isinstance(value, tuple | list):
        for item in value:
            yield from storages(item)
    elif isinstance(value, Tensor) and value.layout == torch.strided:
        yield value.untyped_storage()
