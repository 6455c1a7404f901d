"""The folder of `TrainStep.save`: a model's own files, and the state that training goes on from.

The state is written first, under a new name. The weights' file names it, so replacing that one
file commits the whole save.
"""

import logging
import secrets
from pathlib import Path
from typing import Any

from torch.optim import Optimizer

from scrimp.checkpoint._dtypes import torch_name
from scrimp.checkpoint._tensor_file import DamagedFile
from scrimp.distributed._group import Ranks
from scrimp.errors import InputError, ScrimpError
from scrimp.memory.storage._store import Store
from scrimp.train_step._runner import BatchRunner
from scrimp.train_step.saving._description import description, require_same_description
from scrimp.train_step.saving._optimizer_state import (
    check_optimizer_state,
    load_optimizer_state,
    make_room_to_load,
)
from scrimp.train_step.saving._random_state import random_state, set_random_state
from scrimp.train_step.saving._state_file import read_state, write_state
from scrimp.train_step.saving._training_state import (
    NotPlain,
    read_training_state,
    write_training_state,
)
from scrimp.train_step.saving._weights import WeightsFile
from scrimp.utils._files import file_crc32, writing_to

FORMAT = 2
_TORCH_FORMAT = 1
# Of the state's file, by format.
_READERS = {
    _TORCH_FORMAT: read_state,
    FORMAT: read_training_state,
}
_STATES = "training_state"  # a subfolder, as some tools take every tensor file for weights

_log = logging.getLogger("scrimp")


def save(
    folder: Path, runner: BatchRunner, optimizer: Optimizer, ranks: Ranks, counters: Any
) -> None:
    """Save on rank 0. Every rank waits for that, and raises if it fails."""
    randoms = ranks.gather(random_state(runner.budget.device))
    with ranks.failing_together("Saving failed on rank 0. Its own output has the cause."):
        if ranks.is_rank_zero:
            _write(folder, runner, optimizer, {"counters": counters, "random": randoms})


def verified(folder: Path, runner: BatchRunner, optimizer: Optimizer) -> dict[str, Any]:
    """Return a save's state, once it is certain that all of the save can be loaded."""
    module = runner.module
    weights = WeightsFile(module, folder, runner.store)
    metadata = weights.verify()
    path = _verified_state(folder, metadata)
    state: dict[str, Any] = _READERS[metadata["format"]](path)
    require_same_description(state, description(module, optimizer), folder)
    weights.verify_settings()
    check_optimizer_state(state["optimizer"], optimizer, runner, path)
    return state


def load(
    folder: Path, state: dict[str, Any], runner: BatchRunner, optimizer: Optimizer, rank: int
) -> None:
    make_room_to_load(runner, optimizer, state["optimizer"])
    weights = WeightsFile(runner.module, folder, runner.store)
    weights.read()
    weights.read_left_out(state["model"])
    load_optimizer_state(state["optimizer"], optimizer, runner)
    if rank < len(state["random"]):
        set_random_state(runner.budget.device, state["random"][rank])


def make_room_to_save(folder: Path, runner: BatchRunner) -> None:
    runner.drop_gradients()
    runner.budget.device.release_cached()  # or the gradients' pages would stay resident
    offloader = runner.budget.offloader
    if offloader:
        offloader.begin()
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)


def _write(folder: Path, runner: BatchRunner, optimizer: Optimizer, state: dict[str, Any]) -> None:
    make_room_to_save(folder / _STATES, runner)
    weights = WeightsFile(runner.module, folder, runner.store)
    state |= {"optimizer": optimizer.state_dict(), "model": weights.left_out()}
    state |= description(runner.module, optimizer)
    path, version = _write_state(folder / _STATES, state, runner.store)
    try:
        weights.write({"format": version, "state": path.name, "state_crc32": file_crc32(path)})
    except ScrimpError:
        path.unlink()
        raise
    _remove_other_states(path)
    kinds = {torch_name(weight.dtype) for weight in runner.module.parameters()}
    _log.info(f"Saved {' and '.join(sorted(kinds))} weights in {weights.path}.")


def _write_state(folder: Path, state: dict[str, Any], store: Store) -> tuple[Path, int]:
    """Write the state under a new name. Return its file and its format."""
    path = folder / f"state-{secrets.token_hex(4)}.safetensors"
    try:
        write_training_state(path, state, store)
    except NotPlain:  # only torch's own files can hold a quantized tensor, or a user's class
        path = path.with_suffix(".pt")
        write_state(path, state, store)
        return path, _TORCH_FORMAT
    return path, FORMAT


def _remove_other_states(path: Path) -> None:
    """Remove the states of earlier saves in any format, and the hidden files of killed ones."""
    for name in "state-????????.safetensors", "state-????????.pt":
        for old in [*path.parent.glob(name), *path.parent.glob(f".{name}.*")]:
            if old != path:
                old.unlink()


def _verified_state(folder: Path, metadata: dict[str, Any]) -> Path:
    if "state" not in metadata:
        raise InputError(
            f"The weights in {folder} were not written by TrainStep.save, so there is no training "
            "to go on with. To start from them, load them with from_pretrained."
        )
    if metadata["format"] not in _READERS:
        raise InputError(f"{folder} was saved by a later version of scrimp. Upgrade scrimp.")
    path = folder / _STATES / Path(metadata["state"]).name
    if not path.is_file():
        raise InputError(f"{path} is missing. Restore it, or start anew from the weights alone.")
    if file_crc32(path) != metadata["state_crc32"]:
        raise DamagedFile(path, "its checksum does not match")
    return path
