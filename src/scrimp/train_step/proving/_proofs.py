"""Which proofs a plan needs, and when."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from scrimp.train_step._choosing_pieces import Leeway
from scrimp.train_step._losses import Result
from scrimp.train_step._measuring import Meter
from scrimp.train_step._passes import Pass, Passes
from scrimp.train_step._plan import Constraints, Plan
from scrimp.train_step._rows import RowBatch
from scrimp.train_step.interception._calls import CannotSplit
from scrimp.train_step.offloading._streamed_blocks import CannotChunk
from scrimp.train_step.proving._calls import CallProof
from scrimp.train_step.proving._positions import PositionProof
from scrimp.train_step.proving._proof import SplitProof
from scrimp.train_step.proving._structure import NewPath, StructureProof

Traced = dict[StructureProof, bool]  # the proofs that a batch rests on, and whether each traced it


class Proofs:
    """A split has to pass two tests: of its numbers and of its structure. So do chunks of rows,
    and the pieces of a call.

    The methods raise `CannotSplit`, `CannotChunk`, `WholeCalls` or `WholeRows` for a plan that
    fails one. A split that `is_trusted` by the user is not tested, nor is the chunks' structure.
    """

    def __init__(self, passes: Passes, meter: Meter, *, is_trusted: bool) -> None:
        self._passes = passes
        self._is_trusted = is_trusted
        self._numbers = SplitProof(passes)
        self._structure = StructureProof(passes)
        self._chunk_numbers = SplitProof(passes, self._in_chunks)
        self._chunk_structure = StructureProof(passes)
        self._calls = CallProof(passes, meter)
        self.positions = PositionProof(passes)

    def leeway(self, batch: RowBatch, constraints: Constraints) -> Leeway | None:
        """Return the pieces that the structure allows for the model's calls, if there are any."""
        of_rows = of_positions = None
        if not constraints.whole_rows_because:
            of_positions = self.positions.leeway(batch)
        if not constraints.may_split and not constraints.whole_calls_because:
            of_rows = self._calls.leeway(batch)
        if not (of_rows and of_positions):
            return of_rows or of_positions
        smallest = replace(of_positions.smallest, cached=of_rows.smallest.cached, rows=1)
        return Leeway(smallest, of_rows.most_rows, of_positions.most_positions)

    def check_refusal(self, batch: RowBatch, constraints: Constraints) -> None:
        """The minimum that a refusal states has to be that of the plan a larger budget gets."""
        if self._doubts_split(batch, constraints):
            self._structure.check(batch)
            self._numbers.check_loss_only(batch)

    def check_numbers(self, batch: RowBatch, plan: Plan) -> None:
        choice = plan.choice
        self._structure.find_dropout_layouts(batch)
        if choice.chunks > 1:
            with _blaming_the_chunks():
                self._chunk_numbers.check(batch, choice)
        if choice.pieces.positions:
            self.positions.check_numbers(batch)
        if choice.pieces.rows:
            self._calls.check_numbers(batch, choice)
        if choice.micro_batches > 1 and self._doubts_split(batch, plan.constraints):
            was_due = self._numbers.check(batch, choice)
            if was_due:  # its rows differ in a new way, or it is time
                self._structure.expire()

    def check_structure(self, batch: RowBatch, plan: Plan) -> Traced:
        """Check a batch that is about to run.

        This cannot be done sooner, as the update's earlier batches may change the branch it takes.
        """
        traced: Traced = {}
        if self._is_trusted:
            return traced
        choice = plan.choice
        if choice.pieces:  # the path of such a pass follows its length, and so tells nothing
            self._structure.expire()
        if choice.micro_batches > 1:
            traced[self._structure] = self._structure.check(batch)
        if choice.chunks > 1:
            blocks = self._passes.levels[choice.level]
            with _blaming_the_chunks():
                traced[self._chunk_structure] = self._chunk_structure.check(batch, blocks)
        return traced

    def check_path(self, batch: RowBatch, result: Result, traced: Traced) -> None:
        """Raise `NewPath` if a real pass did what no trace has seen."""
        if self._structure.lacks_dropout_layouts(batch):
            raise NewPath  # a rate has risen from 0 since the batch was measured
        for proof, was_traced in traced.items():
            proof.follow(result.path, was_traced=was_traced)

    def _in_chunks(self, whole: Pass, first_part: int) -> list[Pass]:
        return [whole._replace(streaming=self._passes.streaming(first_part + 1))]

    def _doubts_split(self, batch: RowBatch, constraints: Constraints) -> bool:
        return constraints.may_split and batch.count > 1 and not self._is_trusted


@contextmanager
def _blaming_the_chunks() -> Iterator[None]:
    try:
        yield
    except CannotSplit:
        raise CannotChunk from None
