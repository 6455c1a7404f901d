"""What attention keeps of a row's chunks, for the chunks after them and for backward."""

from typing import Literal

import torch
from torch import Tensor, nn

from scrimp.train_step.long_rows._kernels import Attended, exact_type
from scrimp.train_step.offloading._shelf import Shelf

_Kind = Literal["key", "value", "key_grad", "value_grad", "output", "log_total"]
_REORDERED_AT_ONCE = 256  # positions


class History:
    """Each attention layer's keys and values over `span`, and their gradients if it `trains`.

    An array has its positions first, so that any range of them is one read.
    """

    def __init__(self, shelf: Shelf, span: range, *, trains: bool) -> None:
        self.span = span
        self._shelf = shelf
        self._trains = trains
        self._arrays: dict[tuple[nn.Module, _Kind], Tensor] = {}
        self._ends: dict[tuple[nn.Module, _Kind], int] = {}  # of what has been written

    def add_keys(self, layer: nn.Module, positions: range, key: Tensor, value: Tensor) -> None:
        """A chunk that runs again has been added already."""
        if self._has(layer, "key", positions):
            return
        self._write(layer, "key", positions, key)
        self._write(layer, "value", positions, value)
        if self._trains:
            exact = exact_type(key)
            self._write(layer, "key_grad", positions, torch.zeros_like(key, dtype=exact))
            self._write(layer, "value_grad", positions, torch.zeros_like(value, dtype=exact))

    def keys(self, layer: nn.Module, positions: range) -> tuple[Tensor, Tensor]:
        return self._read(layer, "key", positions), self._read(layer, "value", positions)

    def add_gradients(self, layer: nn.Module, positions: range, key: Tensor, value: Tensor) -> None:
        key_before, value_before = self.gradients(layer, positions)
        self._write(layer, "key_grad", positions, key.add_(key_before))
        self._write(layer, "value_grad", positions, value.add_(value_before))

    def gradients(self, layer: nn.Module, positions: range) -> tuple[Tensor, Tensor]:
        """Return what the later chunks have given these keys and values."""
        return self._read(layer, "key_grad", positions), self._read(layer, "value_grad", positions)

    def add_result(self, layer: nn.Module, positions: range, result: Attended) -> None:
        """On a long row attention is most of the work, so it is worth a write not to redo it."""
        if self._trains and self._shelf.can_offload:
            self._write(layer, "output", positions, result.output)
            self._write(layer, "log_total", positions, result.log_total)

    def result(self, layer: nn.Module, positions: range) -> Attended | None:
        if not self._has(layer, "output", positions):
            return None
        output = self._read(layer, "output", positions)
        return Attended(output, self._read(layer, "log_total", positions))

    def reorder(self, rows: Tensor) -> None:
        """Give each row the history of the one that `rows` names, as beam search asks."""
        for (layer, kind), end in list(self._ends.items()):
            for start in range(self.span.start, end, _REORDERED_AT_ONCE):
                positions = range(start, min(end, start + _REORDERED_AT_ONCE))
                values = self._read(layer, kind, positions).index_select(0, rows)
                self._write(layer, kind, positions, values)

    def clear(self) -> None:
        self._ends.clear()

    def room_for_another(self) -> list[Tensor]:
        """Return arrays of the size of these, which stand for another row's in a measurement."""
        return [self._shelf.empty(array.shape, array.dtype) for array in self._arrays.values()]

    def _has(self, layer: nn.Module, kind: _Kind, positions: range) -> bool:
        return self._ends.get((layer, kind), self.span.start) >= positions.stop

    def _write(self, layer: nn.Module, kind: _Kind, positions: range, values: Tensor) -> None:
        values = values.movedim(2, 0)
        name = layer, kind
        if name not in self._arrays:
            shape = len(self.span), *values.shape[1:]
            self._arrays[name] = self._shelf.empty(shape, values.dtype)
        self._shelf.write(self._slice(layer, kind, positions), values)
        self._ends[name] = max(positions.stop, self._ends.get(name, 0))

    def _read(self, layer: nn.Module, kind: _Kind, positions: range) -> Tensor:
        return self._shelf.read(self._slice(layer, kind, positions)).movedim(0, 2)

    def _slice(self, layer: nn.Module, kind: _Kind, positions: range) -> Tensor:
        start = positions.start - self.span.start
        return self._arrays[layer, kind][start : start + len(positions)]
