"""Finding and loading the build of the kernels that suits this CPU. This imports no torch."""

from __future__ import annotations

import ctypes
import logging
import os
import sys
import zlib
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from scrimp.errors import InputError
from scrimp.memory._torch_build import has_loaded_torch, torch_libraries
from scrimp.utils._forking import before_loading_kernels

if TYPE_CHECKING:
    import torch

TORCH = "torch"  # the name that stands for the fallbacks
_BUILDS = ("avx512", "avx2")  # the fastest first
_TYPES = {"i": ctypes.c_int64, "p": ctypes.c_void_p, "d": ctypes.c_double}
_SIGNATURES = {
    "layer_norm": "iiippppi",
    "layer_norm_backward": "iiipippppp",
    "add_dropped": "iiippippiipi",
    "cross_entropy": "iiipipidpp",
    "attend": "ip",
    "linear": "ipippp",
    "pack_rows": "piip",
    "pack_levels": "piipp",
    "panel_height": "",
    "usual_threads": "",
}
_log = logging.getLogger("scrimp")


def usable_builds() -> list[str]:
    """Return the names of the builds that this CPU can run, the fastest first.

    The variable SCRIMP_KERNELS leaves out those that are faster than the one it names.
    """
    names = [*_BUILDS, TORCH]
    fastest = os.environ.get("SCRIMP_KERNELS", "").lower() or names[0]
    if fastest not in names:
        raise InputError(f"SCRIMP_KERNELS is {fastest!r}. Unset it, or give {', '.join(names)}.")
    return [name for name in _BUILDS[names.index(fastest) :] if _path(name)]


def usable_kernels(device: torch.device) -> list[str]:
    """Return the names of the kernels that can run on `device`, ending with the fallbacks'."""
    builds = usable_builds()
    return [*builds, TORCH] if device.type == "cpu" else [TORCH]


@cache
def library(name: str) -> ctypes.CDLL:
    """Load a usable build. It shares torch's OpenMP threads, and its calls release the GIL."""
    loaded = ctypes.CDLL(_path(name))
    for function, signature in _SIGNATURES.items():
        getattr(loaded, function).argtypes = [_TYPES[letter] for letter in signature]
        getattr(loaded, function).restype = ctypes.c_int64
    return loaded


def usual_threads(name: str) -> int:
    """Return the number of threads that torch has been set to, or that it would start with."""
    if has_loaded_torch():
        return int(sys.modules["torch"].get_num_threads())
    allowed: int = library(name).usual_threads()
    if "OMP_NUM_THREADS" in os.environ:
        return allowed
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


def address(tensor: torch.Tensor | None) -> int | None:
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
        _load_openmp()
        build = ctypes.CDLL(found.origin)
        if build.sources_checksum() % 2**32 == checksum:
            return found.origin if build.is_supported() else None
        problem = "they were built from other sources"
    except OSError as error:
        problem = str(error)
    _log.warning(f"The {name} kernels are not used ({problem}). Install scrimp again.")
    return None


def _load_openmp() -> None:
    """Load torch's own copy, which it expects if it comes later. The system may have none."""
    before_loading_kernels()
    for path in torch_libraries("libgomp.so.1"):
        ctypes.CDLL(str(path))
