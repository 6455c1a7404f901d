"""Deciding from the structure of a whole batch's pass whether it can be split.

A test on numbers sees only the few rows that fit, and only differences above rounding. A trace
takes no memory, so it sees every row, and any way in which one reaches another's term.
"""

from collections import Counter
from collections.abc import Hashable, Sequence

from scrimp.errors import ScrimpError
from scrimp.memory._tracking import can_intercept
from scrimp.train_step._blocks import Block
from scrimp.train_step._passes import Passes, described
from scrimp.train_step._rows import RowBatch
from scrimp.train_step.interception._calls import CannotSplit, Unproven
from scrimp.train_step.interception._layouts import ROWS_FIRST
from scrimp.train_step.tracing._facts import Facts
from scrimp.train_step.tracing._ghosts import HAS_GHOSTS
from scrimp.train_step.tracing._trace import CONSTANT, Entry, Signature, Structure, Trace

# The made-up values that Python reads from the whole batch and from a pair of rows. They are far
# apart, so that a threshold is likely to lie between them, and `exp` takes both.
_WHOLE_GUESS, _PAIR_GUESS = 300.0, 1 / 300
_MOST_PAIRS = 6  # for one batch; kinds of rows that are left wait for the next
_MOST_REMEMBERED = 4096  # signatures and paths
_MOST_SURPRISES = 3  # each wastes a pass, so after these every batch is traced beforehand


class NewPath(BaseException):
    """A signal that a pass took a branch which no trace has seen, so the update starts again."""


class StructureProof:
    """What traces have shown about a loss. `check` raises `CannotSplit` if it cannot be split.

    With `of_chunks`, the question is instead whether some blocks can take their rows in chunks.
    """

    def __init__(self, passes: Passes, *, of_chunks: bool = False) -> None:
        self._passes = passes
        self._of_chunks = of_chunks
        self._sizes: set[int] = set()  # of the batches that were traced
        self._signatures: set[Signature] = set()  # that a pair of rows has confirmed
        self._branches: set[Hashable] = set()  # likewise
        self._paths: set[int] = set()
        self._surprises = 0
        self._varies = False

    def check(self, batch: RowBatch, blocks: Sequence[Block] = ()) -> bool:
        """Make sure that the batch can be split. Return whether that took a trace of it."""
        is_routine = not self._varies and self._surprises < _MOST_SURPRISES
        if is_routine and batch.count in self._sizes:
            return False
        obstacle = self._obstacle(batch, blocks)
        if obstacle:
            raise (Unproven if self._varies else CannotSplit)(obstacle)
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

    def find_dropout_layouts(self, batch: RowBatch) -> None:
        """A batch that stays whole needs them too, to get the masks that a split one would."""
        traits = self._passes.traits
        is_wanted = traits.has_dropout and traits.dropout_layouts is None
        if is_wanted and batch.count > 1 and not batch.unsplittable:
            self._obstacle(batch, (), compares=False)
            traits.dropout_layouts = traits.dropout_layouts or {}

    def _obstacle(
        self, batch: RowBatch, blocks: Sequence[Block], *, compares: bool = True
    ) -> str | None:
        if not (can_intercept() and HAS_GHOSTS):
            return "this version of torch does not show how its rows affect each other"
        passes = self._passes
        facts = Facts(passes.module.parameters())
        try:
            with passes.undoing() as snapshot:
                whole = Trace(passes, facts, batch, range(batch.count), _WHOLE_GUESS).run(blocks)
                self._varies |= whole.varies
                self._adopt_layouts(whole)
                if self._of_chunks or not compares:
                    return whole.block_obstacle
                if whole.obstacle or whole.is_empty:
                    self._varies |= whole.is_empty
                    return whole.obstacle
                snapshot.restore()
                # As in a real split, only the buffers and the random state go back in between.
                for pair in self._pairs(whole):
                    part = Trace(passes, facts, batch, pair, _PAIR_GUESS).run()
                    snapshot.rewind()
                    if obstacle := part.obstacle or self._difference(whole, part):
                        return obstacle
                if len(self._branches) < _MOST_REMEMBERED:
                    self._branches.add(whole.branches)
        except ScrimpError:
            raise
        except Exception as error:
            return f"scrimp cannot follow its rows through a pass ({described(error)})"
        return None

    def _adopt_layouts(self, whole: Structure) -> None:
        """The first are final. Later traces depend on the budget, and the masks must not."""
        traits = self._passes.traits
        if whole.layouts and traits.dropout_layouts is None:
            layouts = whole.layouts.items()
            traits.dropout_layouts = {site: each for site, each in layouts if each != ROWS_FIRST}

    def _pairs(self, whole: Structure) -> list[list[int]]:
        """Pick rows to trace apart from the rest: one of each new kind, with a common one.

        A row alone would not do, because nothing then shows which dimension has the rows.
        """
        kinds = Counter(whole.signatures.values())
        new = [kind for kind, _ in reversed(kinds.most_common()) if kind not in self._signatures]
        is_known = len(whole.signatures) in self._sizes and whole.branches in self._branches
        if is_known and not new:
            return []
        usual = kinds.most_common(1)[0][0]
        common = [row for row, kind in whole.signatures.items() if kind == usual]
        others = [*reversed(common), *whole.signatures]
        examples = {kind: row for row, kind in whole.signatures.items()}
        pairs = [[0, 1]]
        for row in [examples[kind] for kind in new[: _MOST_PAIRS - 1]] or common[-1:]:
            pairs.append(sorted([row, next(other for other in others if other != row)]))
        return pairs

    def _difference(self, whole: Structure, part: Structure) -> str | None:
        if part.is_empty:
            return None
        if part.branches != whole.branches:
            return "its code branches on a value that several rows give"
        for difference, value in whole.shared.items():
            if part.shared.get(difference) != value:
                return difference
        for row, signature in part.signatures.items():
            names = _differing(signature, whole.signatures[row])
            if CONSTANT in names:
                return "a row's term uses a number that depends on the other rows"
            if names:
                return f"{min(names)} is not a mean over what it counts"
            if len(self._signatures) < _MOST_REMEMBERED:
                self._signatures.add(whole.signatures[row])
        return None


def _differing(first: Signature, second: Signature) -> set[str]:
    """Return the names under which two signatures differ, as far as both are known."""
    undefined = {entry.name for entry in first | second if entry.value is None}
    uncounted = {entry.name for entry in first | second if entry.terms is None}

    def known(signature: Signature) -> set[Entry]:
        defined = (entry for entry in signature if entry.name not in undefined)
        return {e._replace(terms=None) if e.name in uncounted else e for e in defined}

    return {entry.name for entry in known(first) ^ known(second)}
