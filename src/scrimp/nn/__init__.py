"""Neural network operations that work inside a stated number of bytes."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from scrimp.nn._cross_entropy import linear_cross_entropy

__all__ = ["linear_cross_entropy"]


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that the planner can read `_geometry` without importing torch.
    if name in __all__:
        from scrimp.nn import _cross_entropy

        return getattr(_cross_entropy, name)
    raise AttributeError(f"module 'scrimp.nn' has no attribute {name!r}")
