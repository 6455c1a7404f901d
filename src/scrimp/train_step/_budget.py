"""A model's memory budget, and its place for what does not fit."""

import logging
import os
from typing import NamedTuple

from torch import nn

from scrimp.distributed._launch import rank_budget
from scrimp.errors import InputError
from scrimp.memory._devices import Device, get_device
from scrimp.memory._sizes import Size, format_size
from scrimp.memory.storage._scratch_file import ScratchFile
from scrimp.memory.storage._store import Store
from scrimp.train_step.offloading._offloader import Offloader, offloadable

Folder = str | os.PathLike[str]

_log = logging.getLogger("scrimp")


class Budget(NamedTuple):
    device: Device
    nbytes: int
    offloader: Offloader | None = None
    suggests_offload: bool = True  # whether the user could have passed `offload=`

    @staticmethod
    def of(module: nn.Module, memory: Size | None, offload: Folder | None = None) -> "Budget":
        """Return the budget that `memory` stands for on the device of a model."""
        if any(map(nn.parameter.is_lazy, module.parameters())):
            raise InputError("This model has lazy layers. Call it on one small batch first.")
        # A model that computes on a GPU has its offloaded weights on the host.
        away = {weight for weight in offloadable(module) if weight.is_cpu and offload is not None}
        places = {weight.device for weight in module.parameters() if weight not in away}
        if not places and away:
            places = {buffer.device for buffer in module.buffers()} or {away.pop().device}
        if len(places) != 1:
            raise InputError(
                f"TrainStep needs a model on one device, but this one's parameters are on "
                f"{len(places)}. Move it with model.to(device) first, or pass offload= if it came "
                "from scrimp.from_pretrained."
            )
        device = get_device(places.pop())
        nbytes = rank_budget(memory, device.available_bytes, on_host=device.is_host)
        if memory is None:
            _log.info(f"Budget {format_size(nbytes)}, 80% of what is available.")
        if offload is None:
            return Budget(device, nbytes)
        return Budget(device, nbytes, Offloader(module, Store(device, ScratchFile(offload))))

    @property
    def store(self) -> Store:
        return self.offloader.store if self.offloader else Store(self.device, None)
