"""Comparing the loss and the gradient of a few rows together with those of their parts."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from scrimp.memory._devices import is_out_of_memory
from scrimp.memory._foreach import foreach_
from scrimp.sparse._clipping import total_norm
from scrimp.train_step._choosing import Choice
from scrimp.train_step._losses import divisor
from scrimp.train_step._passes import Pass, Passes, blaming_the_split
from scrimp.train_step._replaying import described
from scrimp.train_step._rows import RowBatch
from scrimp.train_step._trials import Trial
from scrimp.train_step.interception._calls import CannotSplit, Unproven
from scrimp.train_step.probing._probe import OutOfRoom
from scrimp.train_step.proving._contrasts import Contrasts
from scrimp.train_step.proving._tolerance import Comparison, Errors, Sum, errors_of, slack_of
from scrimp.train_step.restoring._generators import same_state

# The lengths to which rows are shortened when whole ones do not fit, the most telling first.
_SHORT = 64
_SHORTER = 16
_SHORTEST = 4
_MOST_ROUNDS = 3  # for one batch; differences that are left wait for the next
_REPEAT_EVERY = 200  # batches, as a loss may change its form while it trains
_OVERRIDE = 'pass split="always" to split it all the same'


class _NoRoom(Exception):
    """Not even two rows fit, and they cannot be shortened."""


class _Attempt(NamedTuple):
    rows: int
    length: int | None  # to which the rows are shortened, if they are
    level: int
    autocast: bool
    chunks: int  # 1 if the weights are streamed, or else 0


class SplitProof:
    """What is known about whether a loss can be split. `check` raises `CannotSplit` if not.

    With `divided`, the question is instead whether the passes that it makes of a whole one give the
    same. Their loss sees all the rows. It also takes the number of rows to set apart.
    """

    def __init__(
        self, passes: Passes, divided: Callable[[Pass, int], list[Pass]] | None = None
    ) -> None:
        self._passes = passes
        self._trial = Trial(passes)
        self._divided = divided
        self._contrasts = Contrasts()
        self._batches_since: int | None = None  # the last check that passed

    def check(self, batch: RowBatch, choice: Choice) -> bool:
        """Make sure that `batch` can be split, given its plan. Return whether a check was due."""
        self._contrasts.examine(batch)
        if self._batches_since is not None:
            self._batches_since += 1
        was_due = self._is_due()
        for _ in range(_MOST_ROUNDS):
            if not self._is_due():
                break
            try:
                rows = self._checked_rows(batch, choice)
            except _NoRoom:
                if self._batches_since is None:
                    raise Unproven("there is no room to check that two rows can be split") from None
                rows = list(range(batch.count))  # the batch's structure is still checked
            if rows is None:
                break
            self._contrasts.mark(rows)
            self._batches_since = 0
        return was_due

    def check_loss_only(self, batch: RowBatch) -> None:
        """Check without gradients, for which a budget that is about to be refused has no room."""
        if self._batches_since is not None:
            return
        self._contrasts.examine(batch)
        choice = Choice(1, 0, 0, chunks=int(self._passes.must_stream()))
        with suppress(_NoRoom):
            self._first_that_runs(batch, choice, gradients=False)

    def _checked_rows(self, batch: RowBatch, choice: Choice) -> list[int] | None:
        """Make the most telling check that fits. Return its rows, or None if they have no loss."""
        if self._passes.trains:
            with suppress(_NoRoom):
                return self._first_that_runs(batch, choice, gradients=True)
        # A budget that holds one row's gradient, and not two's, still holds the loss of two.
        with suppress(_NoRoom):
            return self._first_that_runs(batch, choice, gradients=False)
        # Rows may differ in cost. Two copies of a cheap one still show a sum that does not add up.
        attempt = _Attempt(2, None, choice.level, self._has_autocast, min(1, choice.chunks))
        for row in batch.extreme_rows():
            with suppress(OutOfRoom):
                self._agree(RowBatch(batch.rows([row, row])), attempt, gradients=False)
                return list(range(batch.count))
        raise _NoRoom

    def _is_due(self) -> bool:
        if self._batches_since is None:
            return True
        has_new_differences = bool(self._contrasts)
        return has_new_differences or self._batches_since >= _REPEAT_EVERY

    def _first_that_runs(
        self, batch: RowBatch, choice: Choice, *, gradients: bool
    ) -> list[int] | None:
        """Check on as many and as long rows as fit. Return them, or None if they have no loss."""
        failure = None
        has_no_loss = False
        for attempt in self._attempts(choice, batch.count, gradients):
            rows = self._contrasts.pick(attempt.rows)
            if self._divided:  # such a loss may know its rows by their places, as in groups
                rows = list(range(min(attempt.rows, batch.count)))
            sample = self._sample(batch, rows, attempt.length)
            if sample is None:
                continue
            is_shortened = attempt.length is not None
            try:
                has_no_loss = not self._agree(sample, attempt, gradients)
                if not self._divided:
                    return None if has_no_loss else rows
                if not has_no_loss:
                    return list(range(batch.count))
            except CannotSplit as refusal:
                # A model need not take shortened rows, so a failure on them shows nothing.
                is_failure = str(refusal).startswith("a pass over")
                if not (is_shortened and is_failure):
                    raise
            except Exception as error:
                is_as_planned = not is_shortened and attempt.level == choice.level
                if is_as_planned and not is_out_of_memory(error):
                    failure = f"a pass over {len(rows)} of its rows fails ({described(error)})"
        if has_no_loss:
            return None
        if failure:
            raise CannotSplit(failure)
        raise _NoRoom

    def _sample(self, batch: RowBatch, rows: list[int], length: int | None) -> RowBatch | None:
        sample = RowBatch(batch.rows(rows))
        if length is None:
            return sample
        return _shortened(sample, length, is_host=self._passes.device.is_host)

    def _attempts(self, choice: Choice, count: int, gradients: bool) -> Iterator[_Attempt]:
        """Yield the most telling first. Some losses tie rows together only from three up."""
        planned = choice.level
        chunks = min(1, choice.chunks)
        leanest = planned
        if gradients and not chunks:
            leanest = len(self._passes.levels) - 1
        sizes: list[tuple[int, int | None, int]] = [  # rows, length and level
            (4, None, planned),
            (4, None, leanest),
            (3, None, leanest),
            (4, _SHORT, planned),
            (2, None, leanest),
            (2, None, planned),
            (4, _SHORTER, planned),
            (2, _SHORTEST, planned),
        ]
        if self._divided:
            # The loss sees all the rows in any case, and how layers treat them shows in short ones.
            sizes.insert(0, (4, _SHORTER, planned))
            # It may also need more of them, as one does that takes the top five.
            heights = [8 << doublings for doublings in range((count // 8).bit_length())]
            for rows in *heights, count:
                sizes += [(rows, length, leanest) for length in (_SHORTEST, None)]
        # Without autocast, smaller errors show. But a model may depend on it.
        for autocast in dict.fromkeys([False, self._has_autocast]):
            for rows, length, level in dict.fromkeys(sizes):
                yield _Attempt(rows, length, level, autocast, chunks)

    def _agree(self, sample: RowBatch, attempt: _Attempt, gradients: bool) -> bool:
        """Raise `CannotSplit` if the whole and the parts differ. Return False for no loss."""
        failures = []
        # Rounding will not tip a ReLU twice, so a near miss is tried again with another split.
        for first_part in dict.fromkeys([1, sample.count - 1]):
            errors = self._errors(sample, first_part, attempt, gradients)
            if errors is None:
                return False
            if errors.are_allowed():
                return True
            failures.append(errors)
            if not errors.may_be_a_tipped_relu():
                break
        what = failures[0].culprit()
        raise CannotSplit(
            f"the {what} of {sample.count} rows together is not that of their parts, so the rows "
            f"affect each other or the loss is not a mean over what it counts; {_OVERRIDE}"
        )

    def _errors(
        self, sample: RowBatch, first_part: int, attempt: _Attempt, gradients: bool
    ) -> Errors | None:
        """Return the errors of one split of the sample, or None if it has no loss."""
        passes = self._passes
        passes.traits.forget_precision()
        comparison = self._compare(sample, first_part, attempt, gradients)
        if comparison.shows_nothing():
            return None
        has_half_precision = passes.traits.has_half_precision
        slack = slack_of(passes.module, passes.device, has_half_precision=has_half_precision)
        return errors_of(comparison, slack, has_gradients=gradients)

    def _compare(
        self, sample: RowBatch, first_part: int, attempt: _Attempt, gradients: bool
    ) -> Comparison:
        """Run the sample whole and then in parts, and undo that.

        The parts' gradients are added to minus the whole's, so there is never a second gradient.
        """
        passes = self._passes
        weights = passes.trained_weights() if gradients else []
        every_row = slice(0, sample.count)
        streaming = passes.streaming(attempt.chunks)
        summed = Pass(sample, every_row, attempt.level, streaming, forward_only=not gradients)
        dtype = torch.get_autocast_dtype(self._kind)
        with self._trial.running(), torch.autocast(self._kind, dtype, attempt.autocast):
            whole, random_state = self._run(summed._replace(averages=True))
            self._scale_gradients(weights, -divisor(whole.terms))
            norms = self._gradient_norms(weights)
            parts = [self._run(how) for how in self._parts(summed, first_part)]
            residues = self._gradient_norms(weights)
        if not all(same_state(random_state, state) for _, state in parts):
            raise CannotSplit(f"the model draws random numbers for each row; {_OVERRIDE}")
        return Comparison(whole, [part for part, _ in parts], norms, residues)

    def _parts(self, whole: Pass, first_part: int) -> list[Pass]:
        """Return the passes that together must give what `whole` does."""
        if self._divided:
            return self._divided(whole, first_part)
        first = slice(0, first_part)
        rest = slice(first_part, whole.batch.count)
        return [whole._replace(span=first), whole._replace(span=rest)]

    def _run(self, how: Pass) -> tuple[Sum, Any]:
        """Return a pass's loss and the random state after it. Undo all but its gradients."""
        passes = self._passes
        with blaming_the_split(how):
            result = self._trial.execute(how)
        total = Sum(_number(result.loss), _number(result.terms))
        random_state = passes.snapshot.generators.state()
        passes.snapshot.restore()
        return total, random_state

    def _scale_gradients(self, weights: list[Tensor], factor: Tensor | float) -> None:
        grads = map(self._trial.gradient, weights)
        foreach_("mul_", [grad for grad in grads if grad is not None], factor)

    def _gradient_norms(self, weights: list[Tensor]) -> list[float]:
        return [_norm(self._trial.gradient(weight)) for weight in weights]

    @property
    def _has_autocast(self) -> bool:
        return torch.is_autocast_enabled(self._kind)

    @property
    def _kind(self) -> str:
        return self._passes.device.torch.type


def _number(value: Tensor | float) -> float:
    """Avoid `item`, which a probe treats as a sign of data-dependent sizes."""
    if isinstance(value, Tensor):
        return float(value.reshape(1).tolist()[0])
    return value


def _norm(grad: Tensor | None) -> float:
    if grad is None:
        return 0.0
    return _number(total_norm([grad]))


def _shortened(batch: RowBatch, length: int, *, is_host: bool) -> RowBatch | None:
    """Keep evenly spaced positions of the second dimension, so padding keeps its proportion.

    Return None if nothing is long enough, or if it is not safe: on a GPU, an index that has gone
    out of range ends the process instead of raising an error.
    """

    def is_long(leaf: Any) -> bool:
        return getattr(leaf, "ndim", 0) > 1 and leaf.shape[1] >= 2 * length

    def may_index_a_lost_position(leaf: Any) -> bool:
        if not isinstance(leaf, Tensor) or is_long(leaf):
            return False
        has_integers = leaf.numel() > 0 and not leaf.is_floating_point()
        return has_integers and length <= _number(leaf.max()) <= max(long_lengths)

    def shorten(leaf: Any) -> Any:
        if not is_long(leaf):
            return leaf
        return leaf[:, :: leaf.shape[1] // length]

    long_lengths = [leaf.shape[1] for leaf in batch.leaves if is_long(leaf)]
    if not long_lengths:
        return None
    if not is_host and any(map(may_index_a_lost_position, batch.leaves)):
        return None
    return batch.map(shorten)
