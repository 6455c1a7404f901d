"""Iteration over a long array in fixed-size windows, which avoids full-length temporaries."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import torch
from torch import Tensor

from scrimp.memory._profiles import PROFILES

WINDOW = PROFILES["cpu"].window_elements


class Offloaded(ABC):
    """A flat array that is stored outside the budget and accessed only through `windows`."""

    def __init__(self, count: int, dtype: torch.dtype, device: torch.device) -> None:
        self.count, self.dtype, self.device = count, dtype, device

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
    flat, size = array.view(-1), window_elements(array)
    return (flat[start : start + size] for start in range(0, len(flat), size))


def window_elements(array: Array) -> int:
    return PROFILES[array.device.type].window_elements


def sum_of_squares(tensor: Tensor) -> float:
    """Sum the squares window by window, because one fp32 sum of millions loses several digits."""
    exact = torch.promote_types(tensor.dtype, torch.float32)
    parts = (window.to(exact) for window in windows(tensor.contiguous()))
    squares = [part.dot(part) for part in parts]
    return torch.stack(squares).double().sum().item() if squares else 0.0
