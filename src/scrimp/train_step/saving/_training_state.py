"""A nested state, such as an optimizer's, in a safetensors file with no pickle.

Each tensor is stored under its path in the state. All else is JSON, in the bytes of one more
tensor, `structure`. There, a value that JSON lacks is an object with one key, which names its kind.
"""

import json
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from scrimp.checkpoint._dtypes import torch_name
from scrimp.checkpoint._tensor_file import DamagedFile, places_in
from scrimp.memory._windows import bytes_of
from scrimp.memory.storage._store import Store
from scrimp.train_step.saving._tensors import write_in_slices


class NotPlain(Exception):
    """The state has more than plain tensors, numbers, strings and containers of them."""


def _dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"this version of torch has no type {name}")
    return dtype


_STRUCTURE = "structure"
# A subclass comes before its base, and one that is not listed is restored as its base.
_MAPPINGS: dict[str, Any] = {"ordered_dict": OrderedDict, "counter": Counter, "dict": dict}
_COLLECTIONS: dict[str, Any] = {"size": torch.Size, "tuple": tuple, "set": set}
# For each kind: its class, how it becomes text, and how it is made from that.
_TEXTS: dict[str, tuple[type, Callable[[Any], str], Callable[[str], Any]]] = {
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "bytearray": (bytearray, bytearray.hex, bytearray.fromhex),
    "complex": (complex, repr, complex),
    "device": (torch.device, str, torch.device),
    "dtype": (torch.dtype, torch_name, _dtype_named),
}


def write_training_state(path: Path, state: Any, store: Store) -> None:
    """Replace `path` atomically. Raise `NotPlain` first, for an object of another kind."""
    tensors: dict[str, Tensor] = {}
    structure = json.dumps(_encoded(state, "state", tensors))
    tensors[_STRUCTURE] = torch.frombuffer(bytearray(structure.encode()), dtype=torch.uint8)
    write_in_slices(path, tensors, store, {})


def read_training_state(path: Path) -> Any:
    """Return what a file holds. Its tensors are mapped, so they take no memory until read."""
    places = places_in(path)
    try:
        whole = UntypedStorage.from_file(str(path), shared=False, nbytes=path.stat().st_size)
        storages = {name: whole[place.start : place.stop] for name, place in places.items()}
        structure = bytes_of(_tensor_over(storages[_STRUCTURE], torch.uint8)).tobytes()
        return _decoded(json.loads(structure), storages)
    except (OSError, RuntimeError, ValueError, TypeError, LookupError, AttributeError) as error:
        raise DamagedFile(path, error) from error


def _encoded(value: Any, path: str, tensors: dict[str, Tensor]) -> Any:
    """Return what JSON can hold of the value at `path`, and add its tensors to `tensors`."""
    if isinstance(value, np.generic):  # a schedule that uses NumPy leaves them in the groups
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Tensor) and _is_plain(value):
        return {"tensor": _encoded_tensor(value, path, tensors)}
    if isinstance(value, list):
        return _encoded_items(value, path, tensors)
    for kind, cls in _COLLECTIONS.items():
        if isinstance(value, cls):
            return {kind: _encoded_items(value, path, tensors)}
    for kind, cls in _MAPPINGS.items():
        if isinstance(value, cls):
            return {kind: _encoded_pairs(value, path, tensors)}
    for kind, (cls, to_text, _) in _TEXTS.items():
        if isinstance(value, cls):
            return {kind: to_text(value)}
    raise NotPlain(path)


def _encoded_items(items: Any, path: str, tensors: dict[str, Tensor]) -> list[Any]:
    return [_encoded(item, f"{path}/{index}", tensors) for index, item in enumerate(items)]


def _encoded_pairs(mapping: Mapping[Any, Any], path: str, tensors: dict[str, Tensor]) -> list[Any]:
    """A JSON object would turn every key into a string, and an optimizer's are numbers."""
    return [
        [_encoded(key, path, tensors), _encoded(value, f"{path}/{key}", tensors)]
        for key, value in mapping.items()
    ]


def _encoded_tensor(tensor: Tensor, name: str, tensors: dict[str, Tensor]) -> dict[str, Any]:
    """Store a tensor in the order of its memory, as a fused optimizer needs its strides back."""
    tensor = tensor.detach().to_dense()  # a sparse gradient's momentum
    order = list(range(tensor.dim()))
    if not tensor.is_contiguous():
        order.sort(key=tensor.stride, reverse=True)
    while name in tensors:  # the keys 1 and "1" give one path
        name += "'"
    stored = tensor.permute(order)
    tensors[name] = stored
    return {"name": name, "dtype": torch_name(stored.dtype), "shape": stored.shape, "order": order}


def _is_plain(tensor: Tensor) -> bool:
    """Return whether a tensor is no more than its elements. A wrapper holds other tensors."""
    is_wrapper = hasattr(tensor, "__tensor_flatten__")
    return not (is_wrapper or tensor.is_quantized or tensor.is_nested)


def _decoded(value: Any, storages: Mapping[str, UntypedStorage]) -> Any:
    if isinstance(value, list):
        return [_decoded(item, storages) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "tensor":
        flat = _tensor_over(storages[content["name"]], _dtype_named(content["dtype"]))
        original_order = np.argsort(content["order"]).tolist()
        return flat.view(content["shape"]).permute(original_order)
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind](_decoded(content, storages))
    if kind in _MAPPINGS:
        return _MAPPINGS[kind](dict(_decoded(content, storages)))
    _, _, from_text = _TEXTS[kind]
    return from_text(content)


def _tensor_over(storage: UntypedStorage, dtype: torch.dtype) -> Tensor:
    """Unlike safetensors' own reader, this touches no page of the storage."""
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage)
