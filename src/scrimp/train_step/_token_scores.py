"""Each token's log-probability under an output head, and other figures, without the logits."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from scrimp.train_step._head_form import HeadForm
from scrimp.train_step.caching._deferring import computed
from scrimp.train_step.offloading._stream import Stream
from scrimp.train_step.offloading._streamed_loss import Head, labelled, slices_for, token_losses
from scrimp.utils._context import IS_TRACING


class TokenScores(NamedTuple):
    """All are 0 for a token that is ignored. Only the first has a gradient."""

    log_probability: Tensor
    entropy: Tensor
    log_collision: Tensor  # the log of the sum of the squared probabilities
    mean_logit: Tensor
    is_best: Tensor


def token_scores(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    form: HeadForm,
    stream: Stream | None,
) -> TokenScores:
    """Score one target for each row of `hidden`. `stream` is that of the pass, if it has one."""
    if IS_TRACING.get():
        each = hidden.sum(1)
        return TokenScores(each, each, each, each, each > 0)
    head = Head(weight, bias, form, slices_for(weight, stream))
    order, rows, labels = labelled(computed(hidden), targets, head)
    tally = _Tally(rows)
    losses = token_losses(rows, labels, head, 0, tally.add)
    found = -losses, *tally.summary(len(weight)), tally.best_class == labels
    return TokenScores(*(x.new_zeros(len(targets)).index_copy(0, order, x) for x in found))


class _Tally:
    """Running sums over the slices of the vocabulary."""

    def __init__(self, rows: Tensor) -> None:
        zeros = rows.new_zeros(len(rows), dtype=torch.promote_types(rows.dtype, torch.float32))
        self._highest = zeros - math.inf
        self.best_class = zeros.long()
        # The next three are of exp(logit − the highest so far).
        self._total = zeros.clone()
        self._weighted_logits = zeros.clone()
        self._squares = zeros.clone()
        self._logits = zeros.clone()

    def add(self, rows: slice, classes: slice, logits: Tensor) -> None:
        best, place = logits.max(1)
        is_higher = best > self._highest[rows]
        self.best_class[rows] = torch.where(is_higher, place + classes.start, self.best_class[rows])
        highest = torch.maximum(best, self._highest[rows])
        fading = (self._highest[rows] - highest).exp()
        self._highest[rows] = highest
        shares = (logits - highest[:, None]).exp_()
        self._total[rows].mul_(fading).add_(shares.sum(1))
        self._weighted_logits[rows].mul_(fading).add_((shares * logits).sum(1))
        self._squares[rows].mul_(fading.square()).add_(shares.square_().sum(1))
        self._logits[rows] += logits.sum(1)

    def summary(self, classes: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return the entropy, the log of the sum of the squared probabilities, and the mean."""
        log_total = self._total.log()
        entropy = self._highest + log_total - self._weighted_logits / self._total
        return entropy, self._squares.log() - 2 * log_total, self._logits / classes
