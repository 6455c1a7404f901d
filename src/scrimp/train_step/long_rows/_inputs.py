"""Cutting a Transformer's inputs into chunks, at the borders of packed examples where it can."""

from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scrimp.distributed._launch import even_split
from scrimp.train_step._pieces import WholeRows
from scrimp.train_step.long_rows._masks import Packing

# Flash attention's way to give the borders. Every other kind reads them from `position_ids`.
_FLASH_BORDERS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
_PLAIN = (bool, int, float, str, type(None))

Run = list[range]  # consecutive chunks, of which the first attends to nothing before it


class Inputs:
    """The keyword arguments of a call on `height` rows of `length` tokens."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self._given = {name: given[name] for name in given if name not in _FLASH_BORDERS}
        self.embeddings: Tensor | None = given.get("inputs_embeds")
        self._mask: Tensor | None = given.get("attention_mask")
        self._places: Tensor | None = given.get("position_ids")
        tokens = given.get("input_ids") if self.embeddings is None else self.embeddings
        if not isinstance(tokens, Tensor) or tokens.dim() < 2:
            raise WholeRows("its input is not rows of tokens")
        self.height, self.length = tokens.shape[:2]

    def tensors(self) -> list[Tensor]:
        """Return those that the call is given, without their graphs."""
        return [each.detach() for each in self._given.values() if isinstance(each, Tensor)]

    def last_position(self, before: int = 0) -> Tensor | int:
        return before + self.length - 1 if self._places is None else self._places.max()

    def check(self) -> None:
        """Raise `WholeRows` for an argument that belongs to no position."""
        for name, value in self._given.items():
            if isinstance(value, Tensor):
                is_known = not value.dim() or self._has_positions(name, value)
            else:
                is_known = isinstance(value, _PLAIN)
            if not is_known or (name == "output_attentions" and value):
                raise WholeRows(f"its {name} cannot be cut between positions")
        if self._given.get("use_cache") and self._is_packed():
            raise WholeRows("with use_cache, transformers lets packed examples see each other")

    def of(self, rows: range, positions: range, before: int = 0) -> dict[str, Any]:
        """Return a chunk's arguments. The mask also covers what came `before` this call."""

        def cut(name: str, value: Any) -> Any:
            if not isinstance(value, Tensor) or not value.dim():
                return value
            if len(value) > 1:
                value = value[rows.start : rows.stop]
            if name == "attention_mask":
                return value[:, : before + positions.stop]
            return value[:, positions.start : positions.stop]

        return {name: cut(name, value) for name, value in self._given.items()}

    def packing(self, row: int) -> Packing | None:
        """As in transformers, a row is packed if it has positions and no mask."""
        if self._places is None or self._mask is not None:
            return None
        places = self._places[row if len(self._places) > 1 else 0]
        starts_anew = torch.diff(places, prepend=places[:1] - 1) != 1
        return Packing(starts_anew.cumsum(0), places)

    def example_lengths(self, row: int) -> list[int]:
        packing = self.packing(row)
        if packing is None:
            return [self.length]
        lengths: list[int] = np.bincount(packing.examples.cpu().numpy()).tolist()
        return lengths

    def _is_packed(self) -> bool:
        return any(len(self.example_lengths(row)) > 1 for row in range(self.height))

    def _has_positions(self, name: str, value: Tensor) -> bool:
        has_rows = len(value) in (1, self.height)
        if name == "attention_mask":  # in generating, it is longer than the new tokens
            return has_rows and value.dim() == 2 and value.shape[1] >= self.length
        most_dims = 3 if name == "inputs_embeds" else 2
        return has_rows and 2 <= value.dim() <= most_dims and value.shape[1] == self.length


def runs_of(lengths: list[int], size: int) -> list[Run]:
    """Divide a row's examples into chunks of up to `size`. Only a longer example is cut."""
    runs: list[Run] = []
    start = 0
    for length in lengths:
        stop = start + length
        can_join = bool(runs) and len(runs[-1]) == 1 and stop - runs[-1][0].start <= size
        if can_join:
            runs[-1] = [range(runs[-1][0].start, stop)]
        else:
            runs.append(even_chunks(range(start, stop), size))
        start = stop
    return runs


def even_chunks(span: range, size: int) -> list[range]:
    sizes = even_split(len(span), -(-len(span) // size))
    return [range(*bounds) for bounds in pairwise(accumulate(sizes, initial=span.start))]
