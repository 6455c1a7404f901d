"""Comparing the loss and the gradient of a few rows together with those of their parts."""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from scrimp.memory._devices import is_out_of_memory
from scrimp.memory._foreach import foreach_
from scrimp.sparse._clipping import total_norm
from scrimp.train_step._choosing import Choice
from scrimp.train_step._passes import Pass, Passes, blaming_the_split, described, divisor
from scrimp.train_step._rows import RowBatch
from scrimp.train_step.interception._calls import CannotSplit, Unproven
from scrimp.train_step.probing._probe import OutOfRoom
from scrimp.train_step.proving._contrasts import Contrasts
from scrimp.train_step.restoring._generators import same_state

# The relative errors that rounding explains in fp32. Coarser arithmetic multiplies them.
_LOSS_ERROR, _GRADIENT_ERROR, _ONE_WEIGHTS_ERROR = 2e-5, 1e-4, 3e-3
_EXACT_LOSS = 1e-6
_TF32, _HALF_PRECISION = 30, 500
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

    With `of_chunks`, the question is instead whether streamed blocks can take their rows in chunks.
    """

    def __init__(self, passes: Passes, *, of_chunks: bool = False) -> None:
        self._passes, self._contrasts, self._of_chunks = passes, Contrasts(), of_chunks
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

    def _checked_rows(self, batch: RowBatch, choice: Choice) -> list[int] | None:
        """A budget that holds one row's gradient, and not two's, still holds the loss of two."""
        if self._passes.trains:
            with suppress(_NoRoom):
                return self._first_that_runs(batch, choice, gradients=True)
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
        since = self._batches_since
        return since is None or bool(self._contrasts) or since >= _REPEAT_EVERY

    def check_loss_only(self, batch: RowBatch) -> None:
        """Check without gradients, for which a budget that is about to be refused has no room."""
        if self._batches_since is None:
            self._contrasts.examine(batch)
            with suppress(_NoRoom):
                choice = Choice(1, 0, 0, chunks=self._passes.must_stream())
                self._first_that_runs(batch, choice, gradients=False)

    def _first_that_runs(
        self, batch: RowBatch, choice: Choice, *, gradients: bool
    ) -> list[int] | None:
        """Check on as many and as long rows as fit. Return them, or None if they have no loss."""
        passes, failure = self._passes, None
        for attempt in self._attempts(choice, gradients):
            rows = self._contrasts.pick(attempt.rows)
            sample: RowBatch | None = RowBatch(batch.rows(rows))
            if sample and attempt.length:
                sample = _shortened(sample, attempt.length, is_host=passes.device.is_host)
            if sample is None:
                continue
            try:
                return rows if self._agree(sample, attempt, gradients) else None
            except CannotSplit as refusal:
                if not attempt.length or not str(refusal).startswith("a pass over"):
                    raise
            except Exception as error:
                is_as_planned = not attempt.length and attempt.level == choice.level
                if is_as_planned and not is_out_of_memory(error):
                    failure = f"a pass over {len(rows)} of its rows fails ({described(error)})"
        if failure:
            raise CannotSplit(failure)
        raise _NoRoom

    def _attempts(self, choice: Choice, gradients: bool) -> Iterator[_Attempt]:
        """Yield the most telling first. Some losses tie rows together only from three up."""
        level, chunks = choice.level, min(1, choice.chunks)
        leanest = len(self._passes.levels) - 1 if gradients and not chunks else level
        # The loss sees all the rows in any case, and how blocks treat them shows in short ones.
        sizes: list[tuple[int, int | None, int]] = [(4, 16, level)] * self._of_chunks
        sizes += [(4, None, level), (4, None, leanest), (3, None, leanest), (4, 64, level)]
        sizes += [(2, None, leanest), (2, None, level), (4, 16, level), (2, 4, level)]
        # Without autocast, smaller errors show. But a model may depend on it.
        for autocast in dict.fromkeys([False, self._has_autocast]):
            yield from (_Attempt(*size, autocast, chunks) for size in dict.fromkeys(sizes))

    def _agree(self, sample: RowBatch, attempt: _Attempt, gradients: bool) -> bool:
        """Raise `CannotSplit` if the whole and the parts differ. Return False for no loss."""
        errors = []
        # Rounding can tip a ReLU, which changes the gradient a little. It will not do so twice.
        for first_part in dict.fromkeys([1, sample.count - 1]):
            if (found := self._errors(sample, first_part, attempt, gradients)) is None:
                return False
            errors.append(found)
            if max(found) <= 1:
                return True
            if found[0] > 1 or found[1] > 100:
                break
        what = "loss" if errors[0][0] > 1 and errors[0][1] <= 1 else "gradient"
        raise CannotSplit(
            f"the {what} of {sample.count} rows together is not that of their parts, so the rows "
            f"affect each other or the loss is not a mean over what it counts; {_OVERRIDE}"
        )

    def _errors(
        self, sample: RowBatch, first_part: int, attempt: _Attempt, gradients: bool
    ) -> tuple[float, float] | None:
        """Return the errors of the loss and of the gradient, as multiples of what is allowed.

        The parts' gradients are added to minus the whole's, so there is never a second gradient.
        """
        passes, snapshot = self._passes, self._passes.snapshot
        every = slice(0, sample.count)
        halves = slice(0, first_part), slice(first_part, sample.count)
        spans = [(span, attempt.chunks) for span in (every, *halves)]
        if self._of_chunks:
            spans[1:] = [(every, first_part + 1)]
        weights = passes.trained_weights() if gradients else []
        dtype = torch.get_autocast_dtype(self._kind)
        passes.traits.has_half_precision = False
        sums, states, wholes = list[list[float]](), [], list[float]()
        with passes.trying(), torch.autocast(self._kind, dtype, attempt.autocast):
            for span, chunks in spans:
                how = Pass(sample, span, attempt.level, not sums, chunks=chunks)
                how = how._replace(is_trial=True)
                with blaming_the_split(how), passes.forward_only(not gradients):
                    result = passes.execute(how)
                sums.append([_number(result.loss), _number(result.terms)])
                states.append(snapshot.generators.state())
                snapshot.restore()
                if len(sums) == 1:
                    grads = list(map(passes.trial_gradient, weights))
                    foreach_("mul_", [g for g in grads if g is not None], -divisor(sums[0][1]))
                    wholes = _norms(grads)
                    del grads
            residues = _norms(list(map(passes.trial_gradient, weights)))

        (loss, terms), *parts = sums
        if not all(same_state(states[0], state) for state in states[1:]):
            raise CannotSplit(f"the model draws random numbers for each row; {_OVERRIDE}")
        whole = math.hypot(*wholes)
        if not terms or not math.isfinite(loss + whole):
            return None
        if weights and not whole and not any(residues) and loss == 0:
            return None
        scale = sum(abs(part) for part, _ in parts) + 0.01 * terms
        loss_error = abs(loss - sum(part for part, _ in parts)) / scale
        loss_error += abs(sum(count for _, count in parts) / terms - 1)
        # A weight whose true gradient is zero has only rounding noise.
        slack, allowed = self._slack(), _GRADIENT_ERROR * whole + 1e-30
        noise = allowed / (50 if slack == 1 else 10)
        errors = [
            r / (_ONE_WEIGHTS_ERROR * w + noise) for r, w in zip(residues, wholes, strict=True)
        ]
        # With an exact loss, only the rounding of long sums is left to allow for.
        allowed *= 10 if loss_error < _EXACT_LOSS else 1
        gradient_error = max([math.hypot(*residues) / allowed, *errors])
        loss_error /= slack * _LOSS_ERROR * (10 if gradients else 1)
        return (
            (loss_error, gradient_error / slack)
            if math.isfinite(loss_error + gradient_error)
            else (math.inf, math.inf)
        )

    def _slack(self) -> float:
        """Return how many times coarser than fp32 the last pass's arithmetic was."""
        passes = self._passes
        if passes.traits.has_half_precision:
            return _HALF_PRECISION
        # cuDNN uses TF32 unless it is told not to.
        modules = () if passes.device.is_host else passes.module.modules()
        has_cudnn = any(
            isinstance(m, nn.Conv1d | nn.Conv2d | nn.Conv3d | nn.RNNBase) for m in modules
        )
        return _TF32 if has_cudnn or passes.device.multiplies_in_tf32() else 1

    @property
    def _has_autocast(self) -> bool:
        return torch.is_autocast_enabled(self._kind)

    @property
    def _kind(self) -> str:
        return self._passes.device.torch.type


def _number(value: Tensor | float) -> float:
    return float(value.reshape(1).tolist()[0]) if isinstance(value, Tensor) else value


def _norms(grads: list[Tensor | None]) -> list[float]:
    return [0.0 if grad is None else _number(total_norm([grad])) for grad in grads]


def _shortened(batch: RowBatch, length: int, *, is_host: bool) -> RowBatch | None:
    """Keep evenly spaced positions of the second dimension, so padding keeps its proportion.

    Return None if nothing is long enough, or if it is not safe: on a GPU, an index that has gone
    out of range ends the process instead of raising an error.
    """

    def is_long(leaf: Any) -> bool:
        return getattr(leaf, "ndim", 0) > 1 and leaf.shape[1] >= 2 * length

    if not (longest := max((leaf.shape[1] for leaf in batch.leaves if is_long(leaf)), default=0)):
        return None
    others = (leaf for leaf in batch.leaves if isinstance(leaf, Tensor) and not is_long(leaf))
    integers = (leaf for leaf in others if leaf.numel() and not leaf.is_floating_point())
    if not is_host and any(length <= _number(leaf.max()) <= longest for leaf in integers):
        return None
    return batch.map(lambda leaf: leaf[:, :: leaf.shape[1] // length] if is_long(leaf) else leaf)
