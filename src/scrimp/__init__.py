"""Train and run sequence models inside one stated memory budget.

The names in `__all__`, here, in `scrimp.nn` and in `scrimp.sparse`, are the public interface. They
load on first use, so that importing scrimp does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from scrimp.errors import BudgetTooSmall, InputError, ScrimpError
from scrimp.utils import _forking, _threads

if TYPE_CHECKING:
    from scrimp import integrations, nn, sparse
    from scrimp.data._prefetcher import Prefetcher
    from scrimp.memory._meter import measure
    from scrimp.memory._workspace import workspace
    from scrimp.recompute._scan import scan
    from scrimp.settings._config import TrainConfig
    from scrimp.tasks._train import train
    from scrimp.tasks.chat._generator import Generator
    from scrimp.tasks.translation.inference._translator import Translator
    from scrimp.train_step._train_step import TrainStep
    from scrimp.train_step.saving._pretrained import from_pretrained

__version__ = "0.1.0"
__all__ = [
    "BudgetTooSmall",
    "Generator",
    "InputError",
    "Prefetcher",
    "ScrimpError",
    "TrainConfig",
    "TrainStep",
    "Translator",
    "from_pretrained",
    "integrations",
    "measure",
    "nn",
    "scan",
    "sparse",
    "train",
    "workspace",
]

_HOMES = {
    "Generator": "tasks.chat._generator",
    "Prefetcher": "data._prefetcher",
    "TrainConfig": "settings._config",
    "TrainStep": "train_step._train_step",
    "Translator": "tasks.translation.inference._translator",
    "from_pretrained": "train_step.saving._pretrained",
    "measure": "memory._meter",
    "scan": "recompute._scan",
    "train": "tasks._train",
    "workspace": "memory._workspace",
}


def __getattr__(name: str) -> Any:
    if name in ("train", "Translator", "Generator"):
        _threads.spin_briefly()
    if name in ("train", "Generator"):
        _forking.before_loading_torch()
    if name in _HOMES:
        return getattr(import_module(f"scrimp.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"scrimp.{name}")
    raise AttributeError(f"module 'scrimp' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
