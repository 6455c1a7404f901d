"""Finding and loading the build of the kernels that suits this CPU."""

import ctypes
import logging
import os
import zlib
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor

from scrimp.errors import InputError

TORCH = "torch"  # the name that stands for the fallbacks
_BUILDS = ("avx512", "avx2")  # a CPU that can run one can run the later ones
_TYPES = {"i": ctypes.c_int64, "p": ctypes.c_void_p, "d": ctypes.c_double}
_SIGNATURES = {
    "layer_norm": "iiippppi",
    "layer_norm_backward": "iiipippppp",
    "add_dropped": "iiippippiipi",
    "cross_entropy": "iiipipidpp",
    "attend": "ip",
    "linear": "ipippp",
    "panel_height": "",
}
_log = logging.getLogger("scrimp")


def usable_kernels(device: torch.device) -> list[str]:
    """Return the names of the kernels that can run on `device`, the fastest first.

    The variable SCRIMP_KERNELS leaves out those that are faster than the one it names.
    """
    names = [*_BUILDS, TORCH]
    fastest = os.environ.get("SCRIMP_KERNELS", "").lower() or names[0]
    if fastest not in names:
        raise InputError(f"SCRIMP_KERNELS is {fastest!r}. Unset it, or give {', '.join(names)}.")
    level = torch.backends.cpu.get_cpu_capability().lower()
    if device.type != "cpu" or level not in _BUILDS:
        return [TORCH]
    start = max(names.index(fastest), names.index(level))
    return [name for name in names[start:] if name == TORCH or _path(name)]


@cache
def library(name: str) -> ctypes.CDLL:
    """Load a usable build. It shares torch's OpenMP threads, and its calls release the GIL."""
    loaded = ctypes.CDLL(_path(name))
    for function, signature in _SIGNATURES.items():
        getattr(loaded, function).argtypes = [_TYPES[letter] for letter in signature]
        getattr(loaded, function).restype = ctypes.c_int64
    return loaded


def address(tensor: Tensor | None) -> int | None:
    """Return the pointer to a tensor's elements, which a kernel takes to have no gaps."""
    if tensor is None:
        return None
    assert tensor.is_cpu and tensor.is_contiguous()
    return tensor.data_ptr()


@cache
def _path(name: str) -> str | None:
    found = find_spec(f"{__package__}._{name}")
    if not found:
        return None
    headers = sorted(Path(__file__).with_name("csrc").glob("*.h"))
    checksum = zlib.crc32(b"".join(header.read_bytes() for header in headers))
    try:
        built_from = ctypes.CDLL(found.origin).sources_checksum() % 2**32
        if built_from == checksum:
            return found.origin
        problem = "they were built from other sources"
    except OSError as error:
        problem = str(error)
    _log.warning(f"The {name} kernels are not used ({problem}). Install scrimp again.")
    return None
