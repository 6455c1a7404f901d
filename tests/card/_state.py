"""The stand-in's memory, streams and counters."""

import threading
import weakref
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

MIB = 2**20
CARD, HOST, PINNED = "card", "host", "pinned"
# torch's C++ code thinks that it runs on a CPU, so where it wants a new tensor only shows later.
UNDECIDED = "undecided"


class Race(AssertionError):
    """Two streams use the same storage, and neither waits for the other."""


@dataclass
class Label:
    """Where a storage is, and when each stream last read and wrote it."""

    place: str
    reads: dict = field(default_factory=dict)
    writes: dict = field(default_factory=dict)


def storage_of(tensor):
    if tensor.layout == torch.strided:
        return tensor.untyped_storage()
    with torch._C._DisableTorchDispatch():
        return tensor._values().untyped_storage()


def place_of(tensor):
    label = getattr(storage_of(tensor), "label", None)
    return label.place if label else HOST


class Stream:
    """A queue of work, with a vector clock of all the work that it is known to follow."""

    def __init__(self, card):
        self._card, self.clock = card, Counter()

    def wait_event(self, event):
        self.clock |= event.clock

    wait_stream = wait_event

    def record_event(self):
        event = Stream(self._card)
        event.wait_event(self)
        return event

    def synchronize(self):
        self._card.counts["waits"] += 1
        self._card.host.wait_event(self)

    def run(self, read, written):
        """Note one operation on the storages with these labels."""
        self.clock |= self._card.host.clock
        self.clock[self] += 1
        earlier = [label.writes for label in read + written] + [label.reads for label in written]
        if any(self.clock[other] < time for uses in earlier for other, time in uses.items()):
            raise Race
        for uses in [label.reads for label in read] + [label.writes for label in written]:
            uses[self] = self.clock[self]


class Card:
    """Like CUDA's caching allocator, it keeps freed memory reserved until told to release it."""

    CONTEXT_BYTES = 300 * MIB

    def __init__(self, capacity):
        self.capacity, self.fraction = capacity, 1.0
        self.allocated = self.reserved = self.peak_reserved = 0
        self.counts = Counter()
        self.launched = Counter()  # by operation, to explain a count
        self.copies = []  # each as (destination, bytes, whether pinned, whether on a side stream)
        self.host, self.default_stream = Stream(self), Stream(self)
        self.streams = [self.default_stream]
        self.local = threading.local()

    @property
    def stream(self):
        return getattr(self.local, "stream", None) or self.default_stream

    @property
    def peak_bytes(self):
        return self.CONTEXT_BYTES + self.peak_reserved

    @contextmanager
    def setting(self, name, value):
        """Set `stream`, or the `place` of new tensors, for this thread."""
        before = getattr(self.local, name, None)
        setattr(self.local, name, value)
        try:
            yield
        finally:
            setattr(self.local, name, before)

    @contextmanager
    def counting(self):
        """Yield the counts of this block alone."""
        self.counts, self.launched, self.copies = Counter(), Counter(), []
        try:
            yield self.counts
        finally:
            self.counts = Counter()

    def label(self, storage, place):
        if place == CARD:
            nbytes = -(-storage.nbytes() // 512) * 512
            limit = min(self.capacity - self.CONTEXT_BYTES, self.fraction * self.capacity)
            if self.allocated + nbytes > max(limit, self.reserved):
                raise torch.OutOfMemoryError(f"CUDA out of memory: tried to allocate {nbytes}.")
            self._change(nbytes)
            weakref.finalize(storage, self._change, -nbytes)
        storage.label = Label(place)

    def empty_cache(self):
        self.counts["empty_cache"] += 1
        self.reserved = self.allocated

    def synchronize(self, device=None):
        self.counts["waits"] += 1
        for stream in self.streams:
            self.host.wait_event(stream)

    def _change(self, nbytes):
        self.allocated += nbytes
        self.reserved = max(self.reserved, self.allocated)
        self.peak_reserved = max(self.peak_reserved, self.reserved)
