"""Which build of PyTorch is installed, found without importing it."""

from importlib.util import find_spec
from pathlib import Path

_ADVICE = (
    "This is PyTorch's CUDA build, whose libraries take about 200MiB more than the CPU build's. To "
    "run on a CPU in less: pip install --force-reinstall torch "
    "--index-url https://download.pytorch.org/whl/cpu"
)


def is_cuda_build() -> bool:
    package = find_spec("torch")
    folders = (package and package.submodule_search_locations) or ()
    return any(any(Path(folder, "lib").glob("*torch_cuda.*")) for folder in folders)


def build_advice(*, on_host: bool) -> list[str]:
    """Return a line for a refusal, if another build of PyTorch would lower the minimum."""
    return [_ADVICE] if on_host and is_cuda_build() else []
