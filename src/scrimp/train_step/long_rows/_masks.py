"""Which keys a chunk's queries see. The model's own rule decides, a block of keys at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

import torch
from torch import Tensor, nn

from scrimp.train_step._pieces import WholeRows
from scrimp.train_step.interception._keyed_dropout import RowDropout
from scrimp.train_step.long_rows._history import History

# transformers' form of a mask. It takes the indices of a row, a head, a query and a key.
Rule = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


class Packing(NamedTuple):
    """For each position of a packed row, the number of its example and its place in that."""

    examples: Tensor
    places: Tensor


@dataclass(eq=False)
class Chunk:
    """The positions that the model is running on, and all that their attention needs.

    Attributes:
        history: The keys that come before, or None if these positions see no others.
        key_block: The most of those to take at once.
        last_position: The highest of the whole call's `position_ids`.
        measures: Whether only the costliest block has to run.
        blind: For each layer, the queries that have seen no key at all.
        traced_layers: The attention layers that a trace has passed.
    """

    positions: range
    history: History | None
    key_block: int
    last_position: Tensor | int
    packing: Packing | None = None
    keyed: RowDropout | None = None
    measures: bool = False
    blind: list[Tensor] = field(default_factory=list)
    traced_layers: set[nn.Module] = field(default_factory=set)


class Keys(NamedTuple):
    """A block of keys that some query sees. The other fields are as for `Tile`."""

    positions: range
    visible: Tensor | None
    is_causal: bool


class _Sight(Enum):
    NONE = auto()
    SOME = auto()
    CAUSAL = auto()
    ALL = auto()


class ChunkMask:
    """What the model gets for a mask, and hands on to each layer of one kind."""

    def __init__(
        self,
        chunk: Chunk,
        rule: Rule,
        padding: Tensor | None,
        rows: int,
        device: torch.device,
        *,
        caps_scores: bool,
    ) -> None:
        self.chunk = chunk
        self.caps_scores = caps_scores
        self.has_padding = padding is not None
        self._rule = rule
        self._padding = padding
        self._rows = rows
        self._device = device
        self._sights: dict[range, _Sight] = {}

    def blocks(self) -> Iterator[Keys]:
        """Yield the chunk's own keys, and then the earlier ones."""
        own = self.chunk.positions
        for keys in own, *self._earlier():
            if keys not in self._sights:
                self._sights[keys] = self._sight(keys)
            sight = self._sights[keys]
            if sight is _Sight.SOME:
                yield Keys(keys, self._visible(keys), is_causal=False)
            elif sight is not _Sight.NONE:
                yield Keys(keys, None, is_causal=sight is _Sight.CAUSAL)

    def looks_ahead(self) -> bool:
        """Return whether the first position would see the second."""
        first, second = torch.arange(2, device=self._device).view(2, 1, 1, 1, 1)
        return bool(self._rule(first, first, first, second).any())

    def _earlier(self) -> list[range]:
        chunk = self.chunk
        if chunk.history is None:
            return []
        end = chunk.positions.start
        starts = range(chunk.history.span.start, end, chunk.key_block)
        blocks = [range(start, min(end, start + chunk.key_block)) for start in starts]
        return blocks[:1] if chunk.measures else blocks

    def _sight(self, keys: range) -> _Sight:
        if self.chunk.measures:
            return _Sight.SOME
        visible = self._visible(keys)
        if keys != self.chunk.positions:
            if visible.all():
                return _Sight.ALL
            return _Sight.SOME if visible.any() else _Sight.NONE
        if visible.triu(1).any():
            raise WholeRows("its positions attend to later ones")
        is_causal = torch.equal(visible, torch.ones_like(visible).tril_())
        return _Sight.CAUSAL if is_causal else _Sight.SOME

    def _visible(self, keys: range) -> Tensor:
        """Return a mask of shape (rows, 1, queries, keys)."""
        queries = self.chunk.positions
        row = self._indices(range(self._rows)).view(-1, 1, 1, 1)
        head = self._indices(range(1)).view(1, 1, 1, 1)
        query = self._indices(queries).view(1, 1, -1, 1)
        key = self._indices(keys).view(1, 1, 1, -1)
        if self.chunk.packing:  # Llama 4 counts its spans of attention from each example's start
            examples, places = self.chunk.packing
            visible = self._rule(row, head, places[query], places[key])
            visible = visible & (examples[query] == examples[key])
        else:
            visible = self._rule(row, head, query, key)
        if self._padding is not None:
            visible = visible & self._padding[:, None, None, keys.start : keys.stop]
        return visible.expand(self._rows, 1, len(queries), len(keys))

    def _indices(self, numbers: range) -> Tensor:
        return torch.arange(numbers.start, numbers.stop, device=self._device)
