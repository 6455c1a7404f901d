"""Deciding from the structure of a whole batch's pass whether it can be split.

A test on numbers sees only the few rows that fit, and only differences above rounding. A trace
takes no memory, so it sees every row, and any way in which one reaches another's term.
"""

from collections import Counter
from collections.abc import Hashable, Sequence

from scrimp.errors import ScrimpError
from scrimp.memory._tracking import can_intercept
from scrimp.train_step._blocks import Block
from scrimp.train_step._passes import Passes
from scrimp.train_step._replaying import described
from scrimp.train_step._rows import RowBatch
from scrimp.train_step.interception._calls import CannotSplit, Unproven
from scrimp.train_step.interception._layouts import ROWS_FIRST
from scrimp.train_step.restoring._caches import clear_caches_that_hold
from scrimp.train_step.restoring._snapshot import Snapshot
from scrimp.train_step.tracing._facts import Facts
from scrimp.train_step.tracing._ghosts import HAS_GHOSTS, TABLES, is_table
from scrimp.train_step.tracing._trace import CONSTANT, Entry, Signature, Structure, Trace

# The made-up values that Python reads from the whole batch and from a pair of rows. They are far
# apart, so that a threshold is likely to lie between them, and `exp` takes both.
_WHOLE_GUESS = 300.0
_PAIR_GUESS = 1 / 300
_MOST_PAIRS = 6  # for one batch; kinds of rows that are left wait for the next
_MOST_REMEMBERED = 4096  # signatures and paths, so that a long run does not grow
_MOST_SURPRISES = 3  # each wastes a pass, so after these every batch is traced beforehand


class NewPath(BaseException):
    """A signal that a pass took a branch which no trace has seen, so the update starts again."""


class StructureProof:
    """What traces have shown about a loss. `check` raises `CannotSplit` if it cannot be split.

    Given `blocks`, the question is instead whether those can take their rows in chunks.
    """

    def __init__(self, passes: Passes) -> None:
        self._passes = passes
        self._sizes: set[int] = set()  # of the batches that were traced
        self._signatures: set[Signature] = set()  # that a pair of rows has confirmed
        self._forms: set[Hashable] = set()  # likewise
        self._paths: set[int] = set()  # that the real passes of traced batches took
        self._surprises = 0  # how often `NewPath` was raised
        self._varies = False  # whether one batch's structure may say nothing of the next one's

    def check(self, batch: RowBatch, blocks: Sequence[Block] = ()) -> bool:
        """Make sure that the batch can be split. Return whether that took a trace of it."""
        is_routine = not self._varies and self._surprises < _MOST_SURPRISES
        if is_routine and batch.count in self._sizes:
            return False
        obstacle = self._obstacle(batch, blocks)
        if obstacle and self._varies:
            raise Unproven(obstacle)
        if obstacle:
            raise CannotSplit(obstacle)
        self._sizes.add(batch.count)
        return True

    def expire(self) -> None:
        """Trace the next batch, whatever its size."""
        self._sizes.clear()

    def follow(self, path: int, *, was_traced: bool) -> None:
        """Raise `NewPath` unless a traced batch has taken this path, which a real pass has."""
        if not was_traced and path not in self._paths:
            self._surprises += 1
            self.expire()
            raise NewPath
        if len(self._paths) < _MOST_REMEMBERED:
            self._paths.add(path)

    def lacks_dropout_layouts(self, batch: RowBatch) -> bool:
        traits = self._passes.traits
        is_wanted = traits.has_dropout and traits.dropout_layouts is None
        return is_wanted and batch.count > 1 and not batch.unsplittable

    def find_dropout_layouts(self, batch: RowBatch) -> None:
        """A batch that stays whole needs them too, to get the masks that a split one would."""
        if self.lacks_dropout_layouts(batch):
            self._obstacle(batch, (), compares=False)
            self._passes.traits.adopt_dropout_layouts({})  # if the trace found none

    def _obstacle(
        self, batch: RowBatch, blocks: Sequence[Block], *, compares: bool = True
    ) -> str | None:
        if not (can_intercept() and HAS_GHOSTS):
            return "this version of torch does not show how its rows affect each other"
        try:
            with self._passes.rollback.undoing() as snapshot:
                traces = _Traces(self._passes, snapshot, batch, blocks)
                whole = traces.afresh(range(batch.count), _WHOLE_GUESS)
                self._varies |= whole.varies or whole.is_empty
                self._adopt_layouts(whole)
                if whole.obstacle or whole.is_empty or not compares:
                    return whole.obstacle
                return self._obstacle_in_pairs(traces, whole)
        except ScrimpError:
            raise
        except Exception as error:
            return f"scrimp cannot follow its rows through a pass ({described(error)})"
        finally:
            _forget_tables()

    def _obstacle_in_pairs(self, traces: "_Traces", whole: Structure) -> str | None:
        """Return how a pair of rows is treated differently alone than in the whole batch."""
        pairs = self._pairs(whole)
        for pair in pairs:
            part = traces.afresh(pair, _PAIR_GUESS)
            obstacle = part.obstacle or _shared_difference(whole, part) or _difference(whole, part)
            if obstacle:
                return obstacle
        if pairs:
            part = traces.after_the_last(pairs[-1], _PAIR_GUESS)
            obstacle = part.obstacle or _difference(whole, part)
            if obstacle:
                return obstacle
        if len(self._signatures) + len(self._forms) < _MOST_REMEMBERED:
            self._signatures.update(whole.signatures[row] for pair in pairs for row in pair)
            self._forms.add(_form_of(whole))
        return None

    def _adopt_layouts(self, whole: Structure) -> None:
        if whole.layouts:
            unusual = {site: each for site, each in whole.layouts.items() if each != ROWS_FIRST}
            self._passes.traits.adopt_dropout_layouts(unusual)

    def _pairs(self, whole: Structure) -> list[list[int]]:
        """Pick rows to trace apart from the rest: one of each new kind, with a common one.

        A row alone would not do, because nothing then shows which dimension has the rows.
        """
        commonest_first = [kind for kind, _ in Counter(whole.signatures.values()).most_common()]
        new_kinds = [kind for kind in reversed(commonest_first) if kind not in self._signatures]
        if _form_of(whole) in self._forms and not new_kinds:
            return []
        common_rows = [row for row, kind in whole.signatures.items() if kind == commonest_first[0]]
        partners = [*reversed(common_rows), *whole.signatures]
        example_of = {kind: row for row, kind in whole.signatures.items()}
        examples = [example_of[kind] for kind in new_kinds[: _MOST_PAIRS - 1]]
        pairs = [[0, 1]]
        for row in examples or common_rows[-1:]:
            partner = next(other for other in partners if other != row)
            pairs.append(sorted([row, partner]))
        return pairs


class _Traces:
    """The traces of one batch, each of which may start from the state that `snapshot` has."""

    def __init__(
        self, passes: Passes, snapshot: Snapshot, batch: RowBatch, blocks: Sequence[Block]
    ) -> None:
        self._passes = passes
        self._snapshot = snapshot
        self._batch = batch
        self._blocks = blocks
        self._checks: dict[Hashable, bool] = {}
        self._tables: set[int] = set()

    def afresh(self, rows: Sequence[int], guess: float) -> Structure:
        """Trace these rows as an update's first micro-batch."""
        while True:
            self._snapshot.restore()
            _forget_tables()
            self._facts = Facts(self._passes.module.parameters(), self._tables, self._checks)
            trace = Trace(self._passes, self._facts, self._batch, rows, guess)
            try:
                return trace.run(self._blocks)
            except Exception:
                # An assertion has to pass. It is no branch, as a real pass would end there.
                if trace.last_guess is None or trace.last_guess[0] in self._checks:
                    raise
                place, value = trace.last_guess
                self._checks[place] = not value

    def after_the_last(self, rows: Sequence[int], guess: float) -> Structure:
        """Trace a second micro-batch, which meets whatever the first has left behind."""
        self._snapshot.state.restore_buffers()
        self._snapshot.generators.restore(self._snapshot.random_state)
        return Trace(self._passes, self._facts, self._batch, rows, guess).run(self._blocks)


def _forget_tables() -> None:
    """Clear the caches that have kept a ghost, which a real pass could not use."""
    if TABLES:
        clear_caches_that_hold(is_table)


def _form_of(whole: Structure) -> Hashable:
    """Return what, besides the rows' signatures, calls for a new comparison when it changes."""
    return whole.branches, frozenset(whole.shared), whole.penalty, len(whole.signatures)


def _shared_difference(whole: Structure, part: Structure) -> str | None:
    """Return what differs although every micro-batch must have it the same."""
    if part.is_empty:
        return None
    for difference in whole.shared | part.shared:
        if whole.shared.get(difference) != part.shared.get(difference):
            return difference
    if part.branches != whole.branches:
        return "its code takes another branch for some of the rows alone"
    pairs = zip(whole.penalty, part.penalty, strict=True)
    if not any(first == second and first is not None for first, second in pairs):
        return "its loss has a term for the weights alone that does not grow with its count"
    return None


def _difference(whole: Structure, part: Structure) -> str | None:
    """Return how one of the part's rows enters the results differently than in the whole."""
    if part.is_empty:
        return None
    for row, signature in part.signatures.items():
        names = _differing(signature, whole.signatures[row])
        if CONSTANT in names:
            return "a row's term uses a number that depends on the other rows"
        if names:
            return f"{min(names)} is not a mean over what it counts"
    return None


def _differing(first: Signature, second: Signature) -> set[str]:
    """Return the names under which two signatures differ, as far as both are known."""
    undefined = {entry.name for entry in first | second if entry.value is None}
    uncounted = {entry.name for entry in first | second if entry.terms is None}

    def known(signature: Signature) -> set[Entry]:
        entries = set()
        for entry in signature:
            if entry.name in uncounted:
                entry = entry._replace(terms=None)
            if entry.name not in undefined:
                entries.add(entry)
        return entries

    return {entry.name for entry in known(first) ^ known(second)}
