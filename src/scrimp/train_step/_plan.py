"""What goes into the planner of a batch, and what comes out."""

from dataclasses import dataclass, field
from itertools import accumulate, pairwise

from scrimp.errors import BudgetTooSmall
from scrimp.memory._ledger import Ledger
from scrimp.memory._sizes import format_size
from scrimp.train_step._choosing import Choice
from scrimp.train_step._choosing_pieces import Leeway


@dataclass(frozen=True)
class Constraints:
    """What a plan has to respect, besides the budget. One that proves wrong tightens them.

    Attributes:
        whole_because: Why the batch must not be split, or None if it may be.
        may_chunk: Whether streamed blocks may take their rows in chunks.
        caution: A factor on the measured costs, raised when an allocation fails despite the plan.
        kept_rows: The number of rows whose outputs the caller needs room for.
        least_runtime: The caller's own estimate of the runtime, which a smaller one does not lower.
        whole_calls_because: Why the model's calls must take all their rows, if they must.
        whole_rows_because: Why a row must not be cut into chunks, if it must not.
        leeway: If given, the model's calls go in pieces, within these bounds.
    """

    whole_because: str | None = None
    may_chunk: bool = True
    caution: float = 1.0
    kept_rows: int = 0
    least_runtime: int = 0
    whole_calls_because: str | None = None
    whole_rows_because: str | None = None
    leeway: Leeway | None = None

    @property
    def may_split(self) -> bool:
        return not self.whole_because


@dataclass(frozen=True)
class StepPlan:
    """How `TrainStep` ran its last batch. `str(plan)` gives a one-line summary.

    Attributes:
        micro_batches: The number of rows in each micro-batch.
        recomputed: The names of the blocks that used activation checkpointing.
        chunked_loss: Whether the loss was computed in chunks, without holding all the logits.
        unsplit_because: Why the batch could not be split, or None if splitting was allowed.
        budget_bytes: The memory budget of this process, in bytes.
        parts: The bytes that each part adds to the predicted peak. The keys are "runtime",
            "weights", "gradients", "optimizer", "reserve" and "working".
        offloaded: The bytes of "weights", "gradients", "optimizer" and "activations" that are kept
            outside the budget. A kind with none is left out.
        chunks: The number of chunks of rows in which each block took a micro-batch.
        disk_bytes: The space that the offloaded tensors need in the offload folder.
        read_bytes: The bytes that the update read from that folder, and from the model's own files.
        written_bytes: The bytes that it wrote to the folder.
        cached: The names of the modules that took a whole batch in parts, by gradient caching.
        cached_rows: The most rows in such a part, or 0 if there were none.
        positions: The most positions in a chunk of a long row, or 0 if rows went whole.
    """

    micro_batches: tuple[int, ...]
    recomputed: tuple[str, ...]
    chunked_loss: bool
    unsplit_because: str | None
    budget_bytes: int
    parts: dict[str, int]
    offloaded: dict[str, int] = field(default_factory=dict)
    chunks: int = 1
    disk_bytes: int = 0
    read_bytes: int = 0
    written_bytes: int = 0
    cached: tuple[str, ...] = ()
    cached_rows: int = 0
    positions: int = 0

    @property
    def predicted_peak_bytes(self) -> int:
        """The predicted peak memory of the update in bytes, which is the sum of `parts`."""
        return sum(self.parts.values())

    def __str__(self) -> str:
        recomputed = f"{len(self.recomputed)} blocks recomputed"
        if self.chunks > 1:
            recomputed += f" in {self.chunks} chunks"
        clauses = [
            f"{len(self.micro_batches)} micro-batches of up to {max(self.micro_batches)} rows",
            recomputed,
        ]
        if self.cached_rows:
            clauses.insert(1, f"gradient caching in parts of {self.cached_rows} rows")
        if self.positions:
            clauses.insert(1, f"rows in chunks of {self.positions} positions")
        if self.chunked_loss:
            clauses.append("the chunked loss")
        peak = format_size(self.predicted_peak_bytes)
        clauses.append(f"{peak} of {format_size(self.budget_bytes)}")
        summary = ", ".join(clauses)
        if not self.offloaded:
            return summary
        kinds = ", ".join(f"{kind} {format_size(size)}" for kind, size in self.offloaded.items())
        return (
            f"{summary}; offloaded: {kinds}; {format_size(self.disk_bytes)} on disk, "
            f"{format_size(self.read_bytes)} read and {format_size(self.written_bytes)} written"
        )


@dataclass(frozen=True)
class Plan:
    """A way to run one batch inside the budget.

    Attributes:
        choice: How the work is divided, and what is recomputed.
        room: The bytes that were left for the tensors of a pass, divided by the caution.
        constraints: Those under which it was made.
        report: What the user is told of it.
    """

    choice: Choice
    room: int
    constraints: Constraints
    report: StepPlan

    @property
    def spans(self) -> list[slice]:
        """The rows of each micro-batch."""
        bounds = accumulate(self.report.micro_batches, initial=0)
        return [slice(start, stop) for start, stop in pairwise(bounds)]

    @property
    def headroom(self) -> float:
        """How many times over its room would hold the working memory."""
        return self.room / max(1, self.report.parts["working"])


@dataclass(frozen=True)
class Refusal:
    """No way to run a batch fits. `ledger` has the leanest, and `margin` is as for its refusal.

    With a `fault`, not even that could be measured.
    """

    subject: str
    ledger: Ledger
    margin: int
    notes: tuple[str, ...]
    fault: str | None = None

    @property
    def minimum_bytes(self) -> int:
        return self.error().minimum_bytes

    def error(self, *advice: str) -> BudgetTooSmall:
        details = self.ledger.where_it_goes(), *self.notes, *advice
        return self.ledger.refusal(self.subject, *details, margin=self.margin)
