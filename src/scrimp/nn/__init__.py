"""Neural network operations that work inside a stated number of bytes."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from scrimp.nn._cross_entropy import linear_cross_entropy
    from scrimp.nn._rnn import GRU, LSTM, RNN

__all__ = ["GRU", "LSTM", "RNN", "linear_cross_entropy"]


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that the planner can read `_geometry` without importing torch.
    if name in __all__:
        home = "_cross_entropy" if name == "linear_cross_entropy" else "_rnn"
        return getattr(import_module(f"scrimp.nn.{home}"), name)
    raise AttributeError(f"module 'scrimp.nn' has no attribute {name!r}")
