"""Going through a long array a window at a time, so that nothing as long is ever made."""

from collections.abc import Iterator

import torch
from torch import Tensor

WINDOW = 2**18  # elements


def windows(array: Tensor, *, changing: bool = False) -> Iterator[Tensor]:
    flat = array.view(-1)
    return (flat[start : start + WINDOW] for start in range(0, len(flat), WINDOW))


def sum_of_squares(tensor: Tensor) -> float:
    """By windows, because one fp32 sum over millions of squares loses several digits."""
    exact = torch.promote_types(tensor.dtype, torch.float32)
    parts = (window.to(exact) for window in windows(tensor.contiguous()))
    squares = [part.dot(part) for part in parts]
    return torch.stack(squares).double().sum().item() if squares else 0.0
