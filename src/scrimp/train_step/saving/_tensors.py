"""Safetensors files of whole tensors, which are never all in memory because of the file."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from scrimp.checkpoint._dtypes import is_storable, stored_name
from scrimp.checkpoint._tensor_file import Entry, write_tensors
from scrimp.memory._windows import bytes_of
from scrimp.memory.storage._store import Store


def write_in_slices(
    path: Path, tensors: Mapping[str, Tensor], store: Store, metadata: Mapping[str, Any]
) -> None:
    """Replace `path` atomically with these tensors, wherever each one is kept."""
    # Wide elements go first, so that all are aligned.
    names = sorted(tensors, key=lambda name: -tensors[name].element_size())
    layout = {name: entry_of(tensors[name]) for name in names}
    data = (part for name in names for part in _slices(tensors[name], store))
    store.finish()
    write_tensors(path, layout, data, metadata)


def entry_of(tensor: Tensor) -> Entry:
    """Return a tensor's type and shape in a file. A type that the format lacks is kept as bytes."""
    if is_storable(tensor.dtype):
        return stored_name(tensor.dtype), tuple(tensor.shape)
    return stored_name(torch.uint8), (tensor.nbytes,)


def _slices(tensor: Tensor, store: Store) -> Iterator[NDArray[np.uint8]]:
    flat = tensor.detach().reshape(-1)
    for part in store.slices(flat):
        yield bytes_of(store.on_host(flat[part]))
