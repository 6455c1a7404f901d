"""Which rows of a batch are still running at each step."""

from bisect import bisect_right
from collections.abc import Sequence

import torch
from torch import Tensor

from scrimp.errors import InputError


class Rows:
    """The rows of a batch that are still running at each step.

    Inside the loop, rows are sorted longest first, so the running rows are always a prefix.
    """

    def __init__(
        self, lengths: Tensor | Sequence[int] | None, batch: int, time: int, device: torch.device
    ) -> None:
        self.steps = time
        self.ragged = lengths is not None
        self._order: Tensor | None = None  # that sorts the rows, unless they came sorted
        self._ascending: list[int] = []  # the lengths
        if lengths is None:
            return
        given = torch.as_tensor(lengths, device="cpu")
        are_whole_numbers = given.shape == (batch,) and not given.is_floating_point()
        if not are_whole_numbers or ((given < 0) | (given > time)).any():
            raise InputError(
                f"lengths must be {batch} whole numbers from 0 to {time}, one for each row, "
                f"but got {given}."
            )
        descending, order = given.sort(descending=True, stable=True)
        self._ascending = descending.tolist()[::-1]
        self.steps = max(self._ascending, default=0)
        if not torch.equal(descending, given):
            self._order = order.to(device)

    @property
    def reordered(self) -> bool:
        return self._order is not None

    def running(self, step: int) -> slice:
        """Return the slice of sorted rows that are still running at `step`."""
        if not self.ragged:
            return slice(None)
        finished = bisect_right(self._ascending, step)
        return slice(len(self._ascending) - finished)

    def places(self, step: int) -> Tensor | slice:
        """Return the positions of the running rows in the caller's order."""
        if self._order is None:
            return self.running(step)
        return self._order[self.running(step)]

    def trim(self, tensor: Tensor, step: int) -> Tensor:
        """Return the running rows of a sorted tensor."""
        if self.ragged:
            return tensor[self.running(step)]
        return tensor

    def at(self, sequence: Tensor, step: int) -> Tensor:
        """Return the running rows at `step` of an unsorted (time, batch, ...) tensor."""
        if self.ragged:
            return sequence[step, self.places(step)]
        return sequence[step]

    def put(self, sequence: Tensor, step: int, rows: Tensor) -> None:
        """Write the running rows at `step` into an unsorted (time, batch, ...) tensor."""
        if self.ragged:
            sequence[step, self.places(step)] = rows.to(sequence.dtype)
        else:
            sequence[step] = rows.to(sequence.dtype)

    def sort(self, tensor: Tensor) -> Tensor:
        if self._order is None:
            return tensor
        return tensor[self._order]

    def unsort(self, tensor: Tensor) -> Tensor:
        if self._order is None:
            return tensor
        return tensor[self._order.argsort()]
