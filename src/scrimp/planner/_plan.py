"""The memory plan of a run, which splits any batch into micro-batches that fit."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

from scrimp.errors import BudgetTooSmall
from scrimp.memory._ledger import Ledger
from scrimp.memory._profiles import DeviceProfile
from scrimp.ops._geometry import Tiling
from scrimp.planner._footprint import Footprint, Shape

FEWEST_LOSS_ROWS = 64  # in a chunk of the loss; training pads to tiles of this many rows anyway
_CHUNK_COST = 0.1  # the cost of one more loss chunk, relative to one more micro-batch
_RECOMPUTE_COST = 0.25  # share of a block's forward and backward; its output projection runs once


class MicroBatch(NamedTuple):
    """A span of a batch, and the settings with which it fits in the workspace."""

    span: slice  # indexes the batch's sentences
    recomputed: int  # the number of blocks that use activation checkpointing
    loss_rows: int  # rows of logits held at once


Lengths = tuple[Sequence[int], Sequence[int]]  # the token counts of the sources and the targets


@dataclass(frozen=True)
class Plan:
    """The division of a memory budget between the parts of a run."""

    footprint: Footprint
    tiling: Tiling
    fixed: Ledger  # every part but the workspace
    workspace_bytes: int
    leanest: Ledger  # the run at its minimum, whose workspace holds the worst single sentence
    measured_runtime: int = 0  # the runtime before it was rounded up
    offloads: bool = False  # whether the optimizer state is offloaded, outside the budget
    in_memory_bytes: int = 0  # the smallest budget that needs no offloading

    @property
    def profile(self) -> DeviceProfile:
        return self.fixed.profile

    @property
    def budget_bytes(self) -> int:
        return self.fixed.budget

    @property
    def minimum_bytes(self) -> int:
        return self.leanest.minimum

    @property
    def fits(self) -> bool:
        return self.leanest.fits

    @property
    def parts(self) -> dict[str, int]:
        """The bytes that each part of the run adds to the predicted peak."""
        return self.fixed.adding({"workspace": self.workspace_bytes}).breakdown()

    @property
    def predicted_peak_bytes(self) -> int:
        return sum(self.parts.values())

    def refusal(self, subject: str, *details: str) -> BudgetTooSmall:
        """Return the error for a plan that does not fit."""
        return self.leanest.refusal(subject, *details, flag=True)

    def shrunk(self) -> "Plan | None":
        """Return this plan with half the workspace, or None if the workspace cannot shrink."""
        smaller = max(self.workspace_bytes // 2, self.leanest.parts["workspace"])
        if smaller >= self.workspace_bytes:
            return None
        return replace(self, workspace_bytes=smaller)

    def split_for_training(self, lengths: Lengths) -> list[MicroBatch]:
        """Split a batch into the micro-batches that train fastest.

        The choice is between few micro-batches with activation checkpointing, and more without.
        """
        blocks = self.footprint.blocks

        def greedy_split(recomputed: int) -> list[slice]:
            return self._split(lengths, partial(self._trains, recomputed=recomputed))

        plain = greedy_split(0)
        if len(plain) <= 1:
            return self._micro_batches(lengths, plain)
        splits = [plain, *(greedy_split(n) for n in {blocks // 2, blocks} - {0})]
        # Equal micro-batches need less checkpointing than full ones followed by a small remainder.
        for count in sorted({len(spans) for spans in splits}):
            even = _even_split(lengths, count)
            if all(self._trains(_shape(lengths, span), blocks) for span in even):
                splits.append(even)
        options = [self._micro_batches(lengths, spans) for spans in splits]

        def cost(micro_batch: MicroBatch) -> float:
            tokens = sum(self.tiling.pad(sum(side[micro_batch.span])) for side in lengths) / 2
            redone = _RECOMPUTE_COST * micro_batch.recomputed / max(1, blocks)
            chunks = -(-sum(lengths[1][micro_batch.span]) // micro_batch.loss_rows)
            overhead = self.profile.micro_batch_cost * (1 + _CHUNK_COST * chunks)
            return tokens * (1 + redone) + overhead

        return min(options, key=lambda micro_batches: sum(map(cost, micro_batches)))

    def split_for_scoring(self, lengths: Lengths) -> list[MicroBatch]:
        """Split a batch into the largest micro-batches whose loss can be computed."""

        def fits(shape: Shape, loss_rows: int = FEWEST_LOSS_ROWS) -> bool:
            need = self.footprint.scoring_bytes(shape, self.tiling, loss_rows)
            return need <= self.workspace_bytes

        def most_loss_rows(span: slice) -> int:
            return next(filter(partial(fits, _shape(lengths, span)), self._loss_rows()))

        return [MicroBatch(span, 0, most_loss_rows(span)) for span in self._split(lengths, fits)]

    def split_for_search(self, lengths: Lengths, beam: int) -> list[slice]:
        """Split sentences into search batches, given source lengths and output length limits."""

        def fits(shape: Shape) -> bool:
            return (
                shape.sentences * beam <= self.profile.search_rows
                and self.footprint.search_bytes(shape, self.tiling, beam) <= self.workspace_bytes
            )

        return self._split(lengths, fits)

    def _trains(self, shape: Shape, recomputed: int, loss_rows: int = FEWEST_LOSS_ROWS) -> bool:
        """Return whether a training pass with these settings fits in the workspace."""
        need = self.footprint.training_bytes(shape, self.tiling, recomputed, loss_rows)
        return need <= self.workspace_bytes

    def _micro_batches(self, lengths: Lengths, spans: list[slice]) -> list[MicroBatch]:
        """Give each span the least checkpointing, and then the largest loss chunk, that fit."""
        micro_batches = []
        for span in spans:
            fits = partial(self._trains, _shape(lengths, span))
            recomputed = next(filter(fits, range(self.footprint.blocks + 1)))
            rows = next(filter(partial(fits, recomputed), self._loss_rows()))
            micro_batches.append(MicroBatch(span, recomputed, rows))
        return micro_batches

    def _loss_rows(self) -> Iterator[int]:
        """Yield the possible numbers of rows in a loss chunk, largest first."""
        rows = self.profile.loss_rows
        while rows >= FEWEST_LOSS_ROWS:
            yield rows
            rows //= 2

    def _split(self, lengths: Lengths, fits: Callable[[Shape], bool]) -> list[slice]:
        """Split a batch greedily into the longest spans that fit, of at least one sentence each."""
        count = len(lengths[0])
        spans = []
        start = 0

        def too_far(end: int) -> bool:
            shape = _shape(lengths, slice(start, end))
            return shape.source_tokens > self.profile.micro_batch_tokens or not fits(shape)

        while start < count:
            ends = range(start + 2, min(count, start + self.profile.micro_batch_tokens) + 1)
            spans.append(slice(start, start + 1 + bisect_left(ends, True, key=too_far)))
            start = spans[-1].stop
        return spans


def _shape(lengths: Lengths, span: slice) -> Shape:
    sources, targets = (side[span] for side in lengths)
    return Shape(len(sources), sum(sources), sum(targets), max(sources), max(targets))


def _even_split(lengths: Lengths, count: int) -> list[slice]:
    """Split the batch into about `count` micro-batches with similar token counts."""
    ends = list(accumulate(map(sum, zip(*lengths, strict=True))))
    splits = {bisect_left(ends, ends[-1] * part / count) + 1 for part in range(1, count + 1)}
    return [slice(*pair) for pair in pairwise(sorted({0, *splits}))]
