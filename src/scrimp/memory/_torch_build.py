"""Which build of PyTorch is installed, found without importing it."""

import atexit
import ctypes
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from scrimp.memory._sizes import MIB

# As the process ends, the CUDA libraries unload their kernels, and read this much to do so.
_EXIT_BYTES = 176 * MIB
_skips_unloading = False
_ADVICE = (
    "This is PyTorch's CUDA build, whose libraries take about 200MiB more than the CPU build's. To "
    "run on a CPU in less: pip install --force-reinstall torch "
    "--index-url https://download.pytorch.org/whl/cpu"
)


def torch_libraries(pattern: str) -> list[Path]:
    """Return those of torch's shared libraries whose names match. Without torch there are none."""
    package = find_spec("torch")
    if package is None:
        return []
    folders = package.submodule_search_locations or ()
    return [path for folder in folders for path in Path(folder, "lib").glob(pattern)]


def has_loaded_torch() -> bool:
    return sys.modules.get("torch") is not None


def is_cuda_build() -> bool:
    return bool(torch_libraries("*torch_cuda.*"))


def may_find_a_gpu() -> bool:
    """Return False if torch is sure to find none. Only importing it can tell that there is one."""
    if has_loaded_torch() or torch_libraries("*torch_hip.*"):
        return True
    if not is_cuda_build() or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    try:
        ctypes.CDLL("libcuda.so.1")  # the driver's, which comes with a GPU and not with torch
    except OSError:
        return False
    return True


def build_advice(*, on_host: bool) -> list[str]:
    """Return a line for a refusal, if another build of PyTorch would lower the minimum."""
    return [_ADVICE] if on_host and is_cuda_build() else []


def exit_bytes() -> int:
    """Return how much the process will grow while it ends."""
    return _EXIT_BYTES if is_cuda_build() and not _skips_unloading else 0


def skip_unloading(exit_code: Callable[[], int]) -> None:
    """End the process right after Python's own exit handlers, if that saves `exit_bytes`.

    Only a program that owns its process may call this, and before it imports torch.
    """
    global _skips_unloading

    def leave() -> None:
        if not has_loaded_torch():
            return
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):
                stream.flush()
        os._exit(exit_code())

    if is_cuda_build():
        _skips_unloading = True
        atexit.register(leave)  # the first that is registered runs last
