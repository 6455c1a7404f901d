"""Which build of PyTorch is installed, found without importing it."""

import atexit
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


def is_cuda_build() -> bool:
    package = find_spec("torch")
    if package is None:
        return False
    folders = package.submodule_search_locations or ()
    return any(any(Path(folder, "lib").glob("*torch_cuda.*")) for folder in folders)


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
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):
                stream.flush()
        os._exit(exit_code())

    if is_cuda_build():
        _skips_unloading = True
        atexit.register(leave)  # the first that is registered runs last
