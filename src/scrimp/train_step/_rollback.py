"""Undoing what passes have done to a model, to its loss and to the random generators."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from scrimp.memory._devices import Device
from scrimp.memory._workspace import workspace
from scrimp.train_step._losses import Loss
from scrimp.train_step.restoring._hooks import global_hooks
from scrimp.train_step.restoring._snapshot import Snapshot
from scrimp.utils._pytree import batch_bytes


class Rollback:
    """The state at the start of an update, to which trials and failed attempts go back.

    Attributes:
        snapshot: That state.
        copied_bytes: The size of the model's tensors that a pass changes.
    """

    snapshot: Snapshot

    def __init__(self, module: nn.Module, loss: Loss, device: Device) -> None:
        self._module = module
        self._loss = loss
        self._device = device
        self.copied_bytes = 0

    def save(self) -> None:
        self.snapshot = self._take_snapshot()
        self.copied_bytes = batch_bytes(self.snapshot.state.copied)

    def undo(self) -> None:
        """Restore the state that was saved, and release cached memory."""
        self.snapshot.restore()
        torch.clear_autocast_cache()  # this cache and the workspace may hold fake tensors
        workspace(self._device.torch).release()
        self._device.release_cached()

    @contextmanager
    def undoing(self) -> Iterator[Snapshot]:
        """Undo all that the block changes but the gradients, even in the middle of an update."""
        snapshot = self._take_snapshot()
        try:
            yield snapshot
        finally:
            snapshot.restore()
            torch.clear_autocast_cache()

    def _take_snapshot(self) -> Snapshot:
        return Snapshot(self._module, [self._loss.function, *global_hooks()], self._device)
