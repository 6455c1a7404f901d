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
        self._order: Tensor | None = None
        self._ascending: list[int] = []
        if lengths is None:
            return
        given = torch.as_tensor(lengths, device="cpu")
        whole = given.shape == (batch,) and not given.is_floating_point()
        if not whole or bool(((given < 0) | (given > time)).any()):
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
        return slice(len(self._ascending) - bisect_right(self._ascending, step))

    def places(self, step: int) -> Tensor | slice:
        """Return the positions of the running rows in the caller's order."""
        return self.running(step) if self._order is None else self._order[self.running(step)]

    def trim(self, tensor: Tensor, step: int) -> Tensor:
        """Return the running rows of a sorted tensor."""
        return tensor[self.running(step)] if self.ragged else tensor

    def at(self, sequence: Tensor, step: int) -> Tensor:
        """Return the running rows at `step` of an unsorted (time, batch, ...) tensor."""
        return sequence[step, self.places(step)] if self.ragged else sequence[step]

    def put(self, sequence: Tensor, step: int, rows: Tensor) -> None:
        """Write the running rows at `step` into an unsorted (time, batch, ...) tensor."""
        sequence[(step, self.places(step)) if self.ragged else step] = rows.to(sequence.dtype)

    def sort(self, tensor: Tensor) -> Tensor:
        return tensor if self._order is None else tensor[self._order]

    def unsort(self, tensor: Tensor) -> Tensor:
        return tensor if self._order is None else tensor[self._order.argsort()]
