"""Keeping a checkpointed block's matrix products in the store, where that beats recomputing them.

The rest of the block is still recomputed, so it takes no more memory, and gives the same bits.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from scrimp.distributed._launch import launch
from scrimp.errors import ScrimpError
from scrimp.memory._sizes import KIB
from scrimp.memory.storage._store import Store

_SMALLEST = 256 * KIB  # that is worth a write
# A read, and a write to new pages of the file, which takes several times as long as any other.
_TRANSFERS = 6
_DISK_SHARE = 0.5  # of the free space, so that other programs have room


class Tape:
    """The kept products of one call of a block, by their number in the call and their weight."""

    def __init__(self, earlier: "Tape | None") -> None:
        self.kept: dict[tuple[int, int], Tensor] = {}
        self.count = 0  # of the products so far in this run
        self.has_run = False
        # Each piece of a call frees its own.
        self.earlier = weakref.ref(earlier) if earlier else lambda: None


class Products:
    """One pass's access to the tapes. If it is not `enabled`, every product is computed again.

    `promised_bytes` of the disk are for the blocks' inputs, which the pass cannot do without.

    Attributes:
        most_bytes: The most disk space that they have taken at once.
    """

    def __init__(self, store: Store, promised_bytes: int, *, enabled: bool) -> None:
        self._store = store
        self._file = store.file
        self._promised_bytes = promised_bytes
        self._is_enabled = enabled
        self._room: float | None = None  # on the disk, which is asked when it is first needed
        self._held = 0
        self.most_bytes = 0
        self._tape: Tape | None = None
        self._newest: Callable[[], Tape | None] = lambda: None

    def new_tape(self) -> Tape:
        tape = Tape(self._newest())
        self._newest = weakref.ref(tape)
        return tape

    @contextmanager
    def running(self, tape: Tape) -> Iterator[None]:
        """Record the block's products if this is its first run, and otherwise replay them."""
        following = tape.earlier() if tape.has_run else None  # in backward
        for result in following.kept.values() if following else ():
            self._store.read_ahead(result)
        tape.count = 0
        outer = self._tape
        self._tape = tape
        try:
            yield
        finally:
            self._tape = outer
            if tape.has_run:
                tape.kept.clear()
            tape.has_run = True

    def of(self, x: Tensor, weight: Tensor, compute: Callable[[], Tensor]) -> Tensor:
        """Return the product of the rows `x` with `weight`, which `compute` would give."""
        tape = self._tape
        if tape is None:
            return compute()
        key = tape.count, id(weight)
        tape.count += 1
        if key in tape.kept:
            return self._store.read(tape.kept.pop(key))
        result = compute()
        if not tape.has_run and self._is_worth_keeping(result, x.shape[1]):
            try:
                tape.kept[key] = self._written(result)
            except ScrimpError:  # another program has filled the disk
                self._is_enabled = False
        return result

    def _is_worth_keeping(self, result: Tensor, inputs: int) -> bool:
        if not self._is_enabled or self._file is None or result.nbytes < _SMALLEST:
            return False
        # Narrower types move faster and multiply faster alike, so fp32 stands for all.
        moving_flops = (
            _TRANSFERS * torch.float32.itemsize * self._store.device.profile.offload_flops
        )
        if 2 * inputs < moving_flops:
            return False
        if self._room is None:
            own_share = self._file.free_bytes() / launch().local_size
            self._room = _DISK_SHARE * (own_share - self._promised_bytes)
        return self._held + result.nbytes <= self._room

    def _written(self, result: Tensor) -> Tensor:
        stored = self._store.empty(result.shape, result.dtype)
        self._store.write(stored, result)
        self._held += result.nbytes
        self.most_bytes = max(self.most_bytes, self._held)
        weakref.finalize(stored, self._forget, result.nbytes)
        return stored

    def _forget(self, nbytes: int) -> None:
        self._held -= nbytes
