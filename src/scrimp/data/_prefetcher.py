"""`scrimp.Prefetcher`: a thread that loads the next batches ahead, within a memory budget."""

import threading
import weakref
from collections import deque
from collections.abc import Iterable
from typing import Generic, Self, TypeVar

from torch import Tensor

from scrimp.memory._devices import Device, DeviceName, get_device
from scrimp.memory._sizes import Size, parse_size
from scrimp.utils._pytree import batch_bytes, map_tensors

_Batch = TypeVar("_Batch")
_MOST_BATCHES = 256  # a cap on the count, because only tensors, arrays and text have a known size
_FINALISER_WAIT_SECONDS = 5  # so that a source that is stuck cannot hang collection, or the exit


class Prefetcher(Generic[_Batch]):
    """An iterator that loads `batches` ahead in a thread, and moves their tensors to `device`.

    Batches arrive in order. A batch's size is known only once the batch exists. The thread
    therefore requests the next batch when the budget has room for the largest batch so far, or
    when the consumer is waiting. An exception from `batches` is raised after the batches that
    came before it.

    The thread ends when `batches` is exhausted, on `close`, on leaving a `with` block, and when
    the prefetcher is garbage-collected.

    Args:
        batches: Any iterable of batches. Tensors may be nested in tuples, lists, mappings and
            dataclasses.
        device: Where to move the tensors: "cpu", "cuda", "cuda:N", "auto" or a `torch.device`.
        memory: The budget for batches that are loaded ahead, in bytes or as text such as "64MiB"
            or "10%". Tensors, NumPy arrays and strings count towards it.

    Attributes:
        device: The `torch.device` to which the tensors are moved.

    Raises:
        InputError: If `device` is not the CPU or an available CUDA GPU, or if `memory` is not a
            valid size.
    """

    def __init__(
        self, batches: Iterable[_Batch], device: DeviceName = "cpu", memory: Size = "64MiB"
    ) -> None:
        target = get_device(device)  # resolved here: a bare `cuda` means this thread's GPU
        self.device = target.torch
        # The thread refers only to the queue, so that collecting this object can end the thread.
        self._queue = _Queue(batches, target, parse_size(memory, target.available_bytes))
        weakref.finalize(self, self._queue.close, _FINALISER_WAIT_SECONDS)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> _Batch:
        return self._queue.take()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Discard the loaded batches, and wait for the thread to finish its current batch."""
        self._queue.close()


class _Queue(Generic[_Batch]):
    """The loading thread and the batches that it has ready."""

    def __init__(self, batches: Iterable[_Batch], device: Device, budget: int) -> None:
        self._device = device
        self._budget = budget
        self._changed = threading.Condition()
        self._ready: deque[tuple[_Batch, int, list[Tensor]]] = deque()
        self._held = 0  # bytes in the batches that are ready
        self._largest = 0  # bytes in the largest batch so far
        self._waiting = 0  # consumers
        self._ended = False
        self._failure: BaseException | None = None
        self._thread = threading.Thread(
            target=self._fill, args=(batches,), name="scrimp-prefetcher", daemon=True
        )
        self._thread.start()

    def take(self) -> _Batch:
        """Wait for and return the next batch. At the end, raise the source's error if any."""
        with self._changed:
            self._waiting += 1
            self._changed.notify_all()
            try:
                self._changed.wait_for(lambda: self._ready or self._ended)
            finally:
                self._waiting -= 1
            if self._ready:
                batch, size, uploaded = self._ready.popleft()
                self._held -= size
                self._changed.notify_all()
                self._device.adopt(uploaded)
                return batch
            failure = self._failure
            self._failure = None
        self._thread.join()
        raise failure or StopIteration

    def close(self, timeout: float | None = None) -> None:
        with self._changed:
            self._ended = True
            self._failure = None
            self._ready.clear()
            self._changed.notify_all()
        if self._thread is not threading.current_thread():  # a finaliser may run on any thread
            self._thread.join(timeout)

    def _fill(self, batches: Iterable[_Batch]) -> None:
        """Load batches until the source ends or fails, or the queue is closed."""
        failure = None
        try:
            self._device.bind()
            source = iter(batches)
            while self._wait_for_room():
                self._put(next(source))
        except StopIteration:
            pass
        except BaseException as error:
            failure = error
        with self._changed:
            if not self._ended:  # or else the queue was closed, and nobody wants the error
                self._failure = failure
            self._ended = True
            self._changed.notify_all()

    def _wait_for_room(self) -> bool:
        """Wait until another batch fits or is needed. Return False if the queue is closed."""
        # During a GPU upload, a batch has three copies: the original, a pinned one and the GPU's.
        copies = 1 if self._device.is_host else 3

        def may_go_on() -> bool:
            fits = self._held + copies * self._largest <= self._budget
            wanted = self._waiting > 0 and not self._ready
            return self._ended or wanted or (fits and len(self._ready) < _MOST_BATCHES)

        with self._changed:
            self._changed.wait_for(may_go_on)
            return not self._ended

    def _put(self, batch: _Batch) -> None:
        """Move the tensors of `batch` to the device, and add it to the queue."""
        size = batch_bytes(batch)
        uploaded = []
        with self._device.uploading() as upload:

            def move(tensor: Tensor) -> Tensor:
                uploaded.append(upload(tensor))
                return uploaded[-1]

            batch = map_tensors(batch, move)
        with self._changed:
            if not self._ended:
                self._ready.append((batch, size, uploaded))
                self._held += size
                self._largest = max(self._largest, size)
                self._changed.notify_all()
