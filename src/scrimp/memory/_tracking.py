"""Counting the tensor bytes that some code holds. The only user of torch's dispatch modes."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

try:
    from torch.utils._python_dispatch import TorchDispatchMode
except ImportError:
    TorchDispatchMode = None  # type: ignore[assignment,misc]


class TensorTracker:
    """Bytes in the storages that were made under `watch` and are still alive."""

    def __init__(self) -> None:
        self.live_bytes = 0
        self.peak_bytes = 0
        # The public mode sees neither inside composite operations nor the backward pass.
        self.sees_everything = TorchDispatchMode is not None
        self._known: weakref.WeakSet[Any] = weakref.WeakSet()

    def watch(self) -> AbstractContextManager[object]:
        tracker = self

        def observe(
            mode: object,
            func: Callable[..., Any],
            types: object,
            args: Any = (),
            kwargs: Any = None,
        ) -> Any:
            tracker._known.update(storages([args, list((kwargs or {}).values())]))
            result = tracker.run(func, args, kwargs or {})
            for storage in storages(result):
                tracker._count(storage)
            return result

        if self.sees_everything:
            # By default a mode wraps itself for the compiler, and importing that takes 100 MiB.
            members = {"__torch_dispatch__": observe, "_should_skip_dynamo": lambda: False}
            return type("Watch", (TorchDispatchMode,), members)()  # type: ignore[no-any-return]
        return type("Watch", (TorchFunctionMode,), {"__torch_function__": observe})()  # type: ignore[no-any-return]

    def run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Called for each operation that is watched."""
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
    if isinstance(value, tuple | list):
        for item in value:
            yield from storages(item)
    elif isinstance(value, Tensor) and value.layout == torch.strided:
        yield value.untyped_storage()
