"""Files of `torch.save`, which frameworks expect and which the first format of a save has.

They are written and read a slice at a time where their tensors are offloaded.
"""

import mmap
import pickle
from contextlib import nullcontext
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

from scrimp.checkpoint._tensor_file import DamagedFile
from scrimp.errors import InputError
from scrimp.memory import _linux
from scrimp.memory.storage._store import Store
from scrimp.utils._files import replacing
from scrimp.utils._pytree import map_leaves, map_tensors, tensors_in


def write_state(path: Path, state: Any, store: Store) -> None:
    """Replace `path` atomically with a file that `torch.load(weights_only=True)` reads."""
    # A schedule that uses NumPy leaves its scalars in the optimizer's groups.
    state = map_leaves(state, np.generic.item, lambda value: isinstance(value, np.generic))
    state = map_tensors(state, lambda tensor: tensor.to_dense())  # a sparse gradient's momentum
    tensors = tensors_in(state)
    is_offloaded = store.file is not None and any(map(store.holds, tensors))
    # Slices go through a mapping of the file, which saves nothing unless its pages can be released.
    in_slices = is_offloaded and _linux.is_available()
    with replacing(path) as file:
        with torch.serialization.skip_data() if in_slices else nullcontext():
            _save(state, file)
        if in_slices:
            _fill_blanks(file, tensors, store)


def read_state(path: Path) -> Any:
    """Return what a file holds. Its tensors are mapped, so they take no memory until read."""
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (OSError, RuntimeError, pickle.UnpicklingError) as error:
        raise DamagedFile(path, str(error).partition("\n")[0]) from error


def _save(state: Any, file: BinaryIO) -> None:
    try:
        torch.save(state, file)
    except RuntimeError as error:
        if isinstance(error.__context__, OSError):  # torch hides a full disk behind its own error
            raise error.__context__ from None
        raise
    file.flush()
    unsafe = torch.serialization.get_unsafe_globals_in_checkpoint(file.name)
    if unsafe:
        raise InputError(
            f"The optimizer's state holds a {unsafe[0]}, which could only be loaded by "
            "unpickling it. Allow it with torch.serialization.add_safe_globals."
        )


def _fill_blanks(file: BinaryIO, tensors: list[Tensor], store: Store) -> None:
    """Copy the tensors into a file that was saved without their data."""
    path = Path(file.name)
    # Otherwise a full disk would end the process at a write to the mapping.
    _linux.reserve_space(file.fileno(), 0, path.stat().st_size)
    with torch.serialization.set_default_mmap_options(mmap.MAP_SHARED):
        blanks = tensors_in(read_state(path))
    store.finish()
    for blank, tensor in zip(blanks, tensors, strict=True):
        _fill(blank, tensor, store)


def _fill(blank: Tensor, tensor: Tensor, store: Store) -> None:
    if not tensor.is_contiguous():
        blank.copy_(tensor)
        return
    flat = tensor.detach().view(-1)
    for part in store.slices(flat):
        blank.detach().view(-1)[part] = store.on_host(flat[part])
        _linux.release_pages(blank.data_ptr(), blank.nbytes)
