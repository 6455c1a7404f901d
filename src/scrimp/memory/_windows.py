"""Iteration over a long array in fixed-size windows, which avoids full-length temporaries."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from scrimp.memory._profiles import PROFILES

WINDOW = PROFILES["cpu"].window_elements


class Offloaded(ABC):
    """A flat array that is stored outside the budget and accessed only through `windows`."""

    def __init__(self, count: int, dtype: torch.dtype, device: torch.device) -> None:
        self.count = count
        self.dtype = dtype
        self.device = device

    @abstractmethod
    def windows(self, changing: bool) -> Iterator[Tensor]: ...


Array = Tensor | Offloaded


def windows(array: Array, *, changing: bool = False) -> Iterator[Tensor]:
    """Yield consecutive flat slices of `array`, each valid until the next is yielded.

    With `changing`, each window of an offloaded array is written back when the iterator advances,
    so the caller must exhaust the iterator.
    """
    if isinstance(array, Offloaded):
        return array.windows(changing)
    flat = array.view(-1)
    size = window_elements(array)
    return (flat[start : start + size] for start in range(0, len(flat), size))


def window_elements(array: Array) -> int:
    return PROFILES[array.device.type].window_elements


def bytes_of(tensor: Tensor) -> NDArray[np.uint8]:
    """Return a NumPy view of the bytes of a contiguous tensor on the host."""
    return tensor.detach().reshape(-1).view(torch.uint8).numpy()


def sum_of_squares(tensor: Tensor) -> float:
    """Sum the squares window by window, because one fp32 sum of millions loses several digits."""
    exact = torch.promote_types(tensor.dtype, torch.float32)
    parts = (window.to(exact) for window in windows(tensor.contiguous()))
    squares = [part.dot(part) for part in parts]
    if not squares:
        return 0.0
    return torch.stack(squares).double().sum().item()
