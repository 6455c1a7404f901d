"""A model's memory budget, and its place for what does not fit."""

import logging
import os
from dataclasses import dataclass

import torch
from torch import nn

from scrimp.distributed._launch import rank_budget
from scrimp.errors import InputError
from scrimp.memory._devices import Device, get_device
from scrimp.memory._ledger import Ledger
from scrimp.memory._sizes import Size, format_size
from scrimp.memory.storage._scratch_file import ScratchFile
from scrimp.memory.storage._store import Store
from scrimp.train_step.offloading._offloader import Offloader, offloadable

Folder = str | os.PathLike[str]

GAPS = 1.1  # bytes that the allocator holds for each byte of tensors
UNLIMITED = 2**62  # bytes; more than any machine has, and still an int64

_log = logging.getLogger("scrimp")


@dataclass(frozen=True)
class Budget:
    """The memory that a process may hold on one device.

    Attributes:
        offloader: The owner of what does not fit, if there is a place for that.
        suggests_offload: Whether the user could have passed `offload=`.
        planned_runtime: The caller's own estimate of the runtime with its kernels loaded, or 0.
            Plans that start from it are the same from one run to the next.
    """

    device: Device
    nbytes: int
    offloader: Offloader | None = None
    suggests_offload: bool = True
    planned_runtime: int = 0

    @staticmethod
    def of(module: nn.Module, memory: Size | None, offload: Folder | None = None) -> "Budget":
        """Return the budget that `memory` stands for on the device of a model."""
        if any(map(nn.parameter.is_lazy, module.parameters())):
            raise InputError("This model has lazy layers. Call it on one small batch first.")
        device = get_device(_device_of(module, may_be_offloaded=offload is not None))
        nbytes = rank_budget(memory, device.available_bytes, on_host=device.is_host)
        if memory is None:
            _log.info(f"Budget {format_size(nbytes)}, 80% of what is available.")
        if offload is None:
            return Budget(device, nbytes)
        return Budget(device, nbytes, Offloader(module, Store(device, ScratchFile(offload))))

    @property
    def store(self) -> Store:
        if self.offloader:
            return self.offloader.store
        return Store(self.device, None)

    @property
    def ledger(self) -> Ledger:
        """The account of this budget, with no claims on it yet."""
        return Ledger(self.nbytes, self.device.profile)

    @property
    def ceiling(self) -> int:
        """The most that the process is meant to hold. The rest is the reserve."""
        return self.ledger.with_reserve().room

    def room_for_tensors(self, promised: int = 0) -> int:
        """Return the bytes of tensors that fit now, besides `promised` bytes that are to come."""
        return int((self.ceiling - self.device.held_bytes() - promised) / GAPS)


def _device_of(module: nn.Module, *, may_be_offloaded: bool) -> torch.device:
    away = set()
    if may_be_offloaded:  # a model that computes on a GPU has its offloaded weights on the host
        away = {weight for weight in offloadable(module) if weight.is_cpu}
    places = {weight.device for weight in module.parameters() if weight not in away}
    if away and not places:
        places = {buffer.device for buffer in module.buffers()} or {away.pop().device}
    if len(places) != 1:
        raise InputError(
            f"TrainStep needs a model on one device, but this one's parameters are on "
            f"{len(places)}. Move it with model.to(device) first, or pass offload= if it came "
            "from scrimp.from_pretrained."
        )
    return places.pop()
