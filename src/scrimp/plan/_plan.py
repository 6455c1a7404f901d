"""A plan: the memory of a run by part, and how it cuts any batch to fit."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

from scrimp.nn._geometry import Tiling
from scrimp.plan._footprint import Footprint, Shape

FEWEST_LOSS_ROWS = 64
_RECOMPUTE_COST = 0.25  # of a block's forward and backward; its output projection is not redone


@dataclass(frozen=True)
class Appetite:
    """How much work at once a kind of device gains from."""

    piece_tokens: int  # of the sources; beyond this, a larger micro-batch is no faster
    loss_rows: int
    search_rows: int
    piece_cost: int  # the fixed cost of one more micro-batch, in tokens


CPU_APPETITE = Appetite(piece_tokens=4096, loss_rows=512, search_rows=640, piece_cost=200)
CUDA_APPETITE = Appetite(piece_tokens=65536, loss_rows=4096, search_rows=4096, piece_cost=16000)


class Piece(NamedTuple):
    """One micro-batch."""

    span: slice  # of the batch's sentences
    recomputed: int  # blocks that are computed again in backward instead of kept
    loss_rows: int  # rows of logits held at once


Lengths = tuple[Sequence[int], Sequence[int]]  # of each source and each target


@dataclass(frozen=True)
class Plan:
    footprint: Footprint
    appetite: Appetite
    tiling: Tiling
    budget_bytes: int
    minimum_bytes: int
    fixed_parts: dict[str, int]
    workspace_bytes: int
    smallest_workspace: int  # holds the worst single sentence of every phase
    earlier_peak: int = 0  # of a phase that ends before this one begins
    measured_runtime: int = 0  # before it was rounded up for `fixed_parts`
    streams: bool = False  # whether the optimizer's state waits outside the budget
    in_memory_bytes: int = 0  # the smallest budget at which it does not

    @property
    def fits(self) -> bool:
        return self.minimum_bytes <= self.budget_bytes

    @property
    def parts(self) -> dict[str, int]:
        parts = self.fixed_parts | {"workspace": self.workspace_bytes}
        beyond = self.earlier_peak - sum(parts.values())
        return parts | ({"start-up": beyond} if beyond > 0 else {})

    @property
    def predicted_peak_bytes(self) -> int:
        return sum(self.parts.values())

    def shrunk(self) -> "Plan | None":
        """The same plan with half the workspace, or None if it can shrink no more."""
        smaller = max(self.workspace_bytes // 2, self.smallest_workspace)
        return replace(self, workspace_bytes=smaller) if smaller < self.workspace_bytes else None

    def training_pieces(self, lengths: Lengths) -> list[Piece]:
        """The fastest way to run a batch: few pieces with recomputation, or more without."""
        best = self._training_pieces(lengths, 0)
        blocks = self.footprint.blocks
        if len(best) == 1 or not blocks:
            return best
        options = [best, *(self._training_pieces(lengths, n) for n in (blocks // 2, blocks))]

        def cost(piece: Piece) -> float:
            tokens = sum(self.tiling.pad(sum(side[piece.span])) for side in lengths) / 2
            redone = _RECOMPUTE_COST * piece.recomputed / blocks
            return tokens * (1 + redone) + self.appetite.piece_cost

        return min(options, key=lambda pieces: sum(map(cost, pieces)))

    def scoring_pieces(self, lengths: Lengths) -> list[Piece]:
        def fits(shape: Shape, loss_rows: int = FEWEST_LOSS_ROWS) -> bool:
            need = self.footprint.scoring_bytes(shape, self.tiling, loss_rows)
            return need <= self.workspace_bytes

        return [
            Piece(span, 0, next(rows for rows in self._loss_row_choices() if fits(shape, rows)))
            for span, shape in self._cut(lengths, fits)
        ]

    def search_spans(self, lengths: Lengths, beam: int) -> list[slice]:
        """Batches to search, given each source's length and its translation's longest."""

        def fits(shape: Shape) -> bool:
            return (
                shape.sentences * beam <= self.appetite.search_rows
                and self.footprint.search_bytes(shape, self.tiling, beam) <= self.workspace_bytes
            )

        return [span for span, _ in self._cut(lengths, fits)]

    def _training_pieces(self, lengths: Lengths, at_least: int) -> list[Piece]:
        def fits(shape: Shape, recomputed: int, loss_rows: int = FEWEST_LOSS_ROWS) -> bool:
            need = self.footprint.training_bytes(shape, self.tiling, recomputed, loss_rows)
            return need <= self.workspace_bytes

        pieces = []
        for span, shape in self._cut(lengths, lambda shape: fits(shape, at_least)):
            # A short last piece may need less than was asked, and a very long sentence more.
            recomputed = next(n for n in range(self.footprint.blocks + 1) if fits(shape, n))
            rows = next(rows for rows in self._loss_row_choices() if fits(shape, recomputed, rows))
            pieces.append(Piece(span, recomputed, rows))
        return pieces

    def _loss_row_choices(self) -> Iterator[int]:
        rows = self.appetite.loss_rows
        while rows >= FEWEST_LOSS_ROWS:
            yield rows
            rows //= 2

    def _cut(
        self, lengths: Lengths, fits: Callable[[Shape], bool]
    ) -> Iterator[tuple[slice, Shape]]:
        """The longest runs of sentences that fit, one after another, and never an empty one."""
        sources, targets = lengths
        source_sums, target_sums = ([0, *accumulate(side)] for side in lengths)
        start = 0

        def shape_to(end: int) -> Shape:
            return Shape(
                end - start,
                source_sums[end] - source_sums[start],
                target_sums[end] - target_sums[start],
                max(sources[start:end]),
                max(targets[start:end]),
            )

        def too_far(end: int) -> bool:
            shape = shape_to(end)
            return shape.source_tokens > self.appetite.piece_tokens or not fits(shape)

        while start < len(sources):
            end = start + 1 + bisect_left(range(start + 2, len(sources) + 1), True, key=too_far)
            yield slice(start, end), shape_to(end)
            start = end
