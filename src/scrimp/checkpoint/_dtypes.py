"""The element types of a safetensors file. This module does not import torch."""

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import torch


class _Type(NamedTuple):
    in_torch: str
    item_bytes: int


_TYPES = {
    "F64": _Type("float64", 8),
    "F32": _Type("float32", 4),
    "F16": _Type("float16", 2),
    "BF16": _Type("bfloat16", 2),
    "F8_E4M3": _Type("float8_e4m3fn", 1),
    "F8_E5M2": _Type("float8_e5m2", 1),
    "C64": _Type("complex64", 8),
    "I64": _Type("int64", 8),
    "I32": _Type("int32", 4),
    "I16": _Type("int16", 2),
    "I8": _Type("int8", 1),
    "U8": _Type("uint8", 1),
    "BOOL": _Type("bool", 1),
}
_NAMES = {each.in_torch: name for name, each in _TYPES.items()}

ITEM_BYTES = {name: each.item_bytes for name, each in _TYPES.items()}


def torch_name(dtype: "torch.dtype") -> str:
    """Return a type's name among torch's attributes, such as "float32"."""
    return str(dtype).removeprefix("torch.")


def is_storable(dtype: "torch.dtype") -> bool:
    return torch_name(dtype) in _NAMES


def stored_name(dtype: "torch.dtype") -> str:
    """Return a storable type's name in a file, such as "F32"."""
    return _NAMES[torch_name(dtype)]
