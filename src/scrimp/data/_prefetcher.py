"""`scrimp.Prefetcher`: a thread that keeps the next batches ready, within a number of bytes."""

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
_MOST_BATCHES = 256  # what is not a tensor, an array or text has no known size
_FORGOTTEN_WAIT_SECONDS = 5


class Prefetcher(Generic[_Batch]):
    """Yields `batches` in order, with their tensors on `device`.

    A batch's size is only known once it exists. So the next one is asked for when there is room
    for the largest so far, or else when the consumer is waiting for it. An exception in the source
    is raised in its place in the order. The thread ends with the source, on `close`, on leaving
    a `with` block, and when the prefetcher is dropped.
    """

    def __init__(
        self, batches: Iterable[_Batch], device: DeviceName = "cpu", memory: Size = "64MiB"
    ) -> None:
        target = get_device(device)  # here, since a bare `cuda` means this thread's card
        self.device = target.torch
        # The thread sees only the queue, so that dropping this object can end it.
        self._queue = _Queue(batches, target, parse_size(memory, target.available_bytes))
        weakref.finalize(self, self._queue.close, _FORGOTTEN_WAIT_SECONDS)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> _Batch:
        return self._queue.take()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Drop what is ready, and wait for the source to finish the batch that it is making."""
        self._queue.close()


class _Queue(Generic[_Batch]):
    def __init__(self, batches: Iterable[_Batch], device: Device, budget: int) -> None:
        self._device, self._budget = device, budget
        self._changed = threading.Condition()
        self._ready: deque[tuple[_Batch, int, list[Tensor]]] = deque()
        self._held = self._largest = self._waiting = 0
        self._ended = False
        self._failure: BaseException | None = None
        self._thread = threading.Thread(
            target=self._fill, args=(batches,), name="scrimp-prefetcher", daemon=True
        )
        self._thread.start()

    def take(self) -> _Batch:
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
            failure, self._failure = self._failure, None
        self._thread.join()
        raise failure or StopIteration

    def close(self, timeout: float | None = None) -> None:
        with self._changed:
            self._ended, self._failure = True, None
            self._ready.clear()
            self._changed.notify_all()
        if self._thread is not threading.current_thread():  # the collector may run anywhere
            self._thread.join(timeout)

    def _fill(self, batches: Iterable[_Batch]) -> None:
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
            self._ended, self._failure = True, None if self._ended else failure
            self._changed.notify_all()

    def _wait_for_room(self) -> bool:
        # On its way to a card, a batch exists as it came, pinned, and on the card.
        copies = 1 if self._device.is_host else 3

        def may_go_on() -> bool:
            fits = self._held + copies * self._largest <= self._budget
            wanted = self._waiting > 0 and not self._ready
            return self._ended or wanted or (fits and len(self._ready) < _MOST_BATCHES)

        with self._changed:
            self._changed.wait_for(may_go_on)
            return not self._ended

    def _put(self, batch: _Batch) -> None:
        size, uploaded = batch_bytes(batch), []
        with self._device.uploading() as upload:

            def move(tensor: Tensor) -> Tensor:
                uploaded.append(upload(tensor))
                return uploaded[-1]

            batch = map_tensors(batch, move)
        with self._changed:
            if not self._ended:
                self._ready.append((batch, size, uploaded))
                self._held, self._largest = self._held + size, max(self._largest, size)
                self._changed.notify_all()
