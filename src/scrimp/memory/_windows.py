"""Going through a long array a window at a time, so that nothing as long is ever made."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import torch
from torch import Tensor

WINDOW = 2**18  # elements


class Offloaded(ABC):
    """A flat array that is kept outside the budget, and reached only through `windows`."""

    def __init__(self, count: int, dtype: torch.dtype, device: torch.device) -> None:
        self.count, self.dtype, self.device = count, dtype, device

    @abstractmethod
    def read(self, start: int, window: Tensor) -> None: ...

    @abstractmethod
    def write(self, start: int, window: Tensor) -> None: ...


Array = Tensor | Offloaded


def windows(array: Array, *, changing: bool = False) -> Iterator[Tensor]:
    """Each window is valid until the next. If it is `changing`, iterate to the very end."""
    if isinstance(array, Tensor):
        flat = array.view(-1)
        yield from (flat[start : start + WINDOW] for start in range(0, len(flat), WINDOW))
        return
    buffer = torch.empty(min(WINDOW, array.count), dtype=array.dtype, device=array.device)
    for start in range(0, array.count, WINDOW):
        array.read(start, window := buffer[: array.count - start])
        yield window
        if changing:
            array.write(start, window)


def sum_of_squares(tensor: Tensor) -> float:
    """By windows, because one fp32 sum over millions of squares loses several digits."""
    exact = torch.promote_types(tensor.dtype, torch.float32)
    parts = (window.to(exact) for window in windows(tensor.contiguous()))
    squares = [part.dot(part) for part in parts]
    return torch.stack(squares).double().sum().item() if squares else 0.0
