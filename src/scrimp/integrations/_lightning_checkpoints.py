"""Writing and reading Lightning's checkpoints without a second copy of what they hold."""

from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import Strategy

from scrimp.checkpoint._tensor_file import DamagedFile
from scrimp.memory._devices import get_device
from scrimp.memory.storage._store import Store
from scrimp.train_step import (
    copying_in_slices,
    keep_precision_on_load,
    read_state,
    unmapped,
)
from scrimp.utils._files import replacing
from scrimp.utils._patching import replaced


class StreamingCheckpointIO(TorchCheckpointIO):
    """Lightning builds a checkpoint in memory twice before it writes, and reads one whole."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        if storage_options is not None or not _is_local(path):
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        target = Path(path).expanduser()
        target.parent.mkdir(parents=True, exist_ok=True)
        with replacing(target) as file:
            torch.save(checkpoint, file)

    def load_checkpoint(self, path: str | Path, *args: Any, **kwargs: Any) -> dict[str, Any]:
        if _is_local(path):
            # What is not plain tensors is for Lightning to unpickle or to refuse, as it was told.
            with suppress(DamagedFile):
                return dict(read_state(Path(path).expanduser()))
        return super().load_checkpoint(path, *args, **kwargs)


def loading_in_slices(strategy: Strategy) -> ExitStack:
    """Return a context in which a strategy takes a mapped checkpoint's tensors one at a time."""
    store = Store(get_device("cpu"), None)
    load_model = strategy.load_model_state_dict
    load_optimizers = strategy.load_optimizer_state_dict

    def model(*args: Any, **kwargs: Any) -> None:
        with copying_in_slices(store):
            load_model(*args, **kwargs)

    def optimizers(checkpoint: Mapping[str, Any]) -> None:
        for optimizer in strategy.optimizers:
            keep_precision_on_load(optimizer)
        states = unmapped(checkpoint["optimizer_states"], store)
        load_optimizers({**checkpoint, "optimizer_states": states})

    patches = ExitStack()
    patches.enter_context(replaced(strategy, "load_model_state_dict", model))
    patches.enter_context(replaced(strategy, "load_optimizer_state_dict", optimizers))
    return patches


def _is_local(path: str | Path) -> bool:
    return "://" not in str(path)
