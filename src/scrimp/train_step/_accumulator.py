"""Gradient accumulation over the batches of one update. It does not step the optimizer."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from scrimp.errors import ScrimpError
from scrimp.memory._foreach import foreach_
from scrimp.memory._growth import GrowthCheck
from scrimp.memory._sizes import MIB
from scrimp.ops._dropout import drawn_number
from scrimp.sparse._clipping import total_norm
from scrimp.train_step._budget import Budget
from scrimp.train_step._data_parallel import (
    broadcast_buffers,
    ranks_of,
    sum_gradients,
    unsynchronised,
)
from scrimp.train_step._losses import Loss, Result, divisor
from scrimp.train_step._passes import Key, RowLayout
from scrimp.train_step._precision import exact_dtype, is_half, narrow_gradients, widen_gradients
from scrimp.train_step._rows import RowBatch
from scrimp.train_step._runner import BatchRunner, Split
from scrimp.train_step.offloading._sliced_step import SlicedStep
from scrimp.train_step.probing._optimizer_cost import trained_by
from scrimp.train_step.restoring._hooks import run_hooks, suspended_hooks
from scrimp.train_step.stepping._masters import keep_precision_on_load, with_masters
from scrimp.utils._keys import keyed_bits

FAILED_ELSEWHERE = "The update failed on another rank. Its own output has the cause."
_GROWTH = 8 * MIB  # of freed gradients that the allocator may keep; the reserve covers it


class WeightedRows(NamedTuple):
    """Rows whose part in an update is `weight` times their summed loss, divided by `terms`."""

    rows: Any
    weight: float
    terms: int  # of the mean that they are part of, which may take in other ranks' rows


class GradientAccumulator:
    """Sets a model's gradients to those of the loss of some batches, over all ranks.

    Attributes:
        outputs: The results of this rank's micro-batches in the last update.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        budget: Budget,
        loss: Loss,
        split: Split,
        layout: RowLayout | None = None,
    ) -> None:
        self._model = model
        self._ranks = ranks_of(model)
        self.optimizer = optimizer
        self._device = budget.device
        self._offloader = budget.offloader
        self._sliced = None
        if budget.offloader:
            budget.offloader.adopt_state_of(optimizer)
            self._sliced = SlicedStep(budget.offloader, optimizer)
        if any(map(is_half, trained_by(optimizer))):
            keep_precision_on_load(optimizer)
        self.runner = BatchRunner(model, loss, optimizer, budget, split, layout, trains=True)
        self.outputs: list[Result] = []

    def __call__(
        self, batches: Sequence[Any], key: Key | None = None, *, hooks: bool = True
    ) -> Tensor:
        """Take the gradient of the mean over all the batches' terms.

        A `key` decides dropout and torch's other draws. Without one, torch's generator does. The
        weights' gradient hooks run once, on the finished gradient, unless the caller runs them
        itself and passes `hooks=False`.

        Returns:
            The summed loss and its count, in one tensor on the device.
        """
        return self._accumulate(batches, None, key, hooks=hooks)

    def weighted(self, batches: Sequence[WeightedRows], key: Key | None = None) -> Tensor:
        """Take the gradient of a weighted sum of the batches' means.

        Returns:
            Each batch's summed loss on this rank, without its weight, in one tensor on the device.
        """
        # Every update ends as a mean, and that of weighted batches is over their rows.
        (rows,) = self._ranks.sum(sum(RowBatch(batch.rows).count for batch in batches))
        row_weights = [rows * batch.weight / batch.terms for batch in batches]
        self._accumulate([batch.rows for batch in batches], row_weights, key, hooks=True)
        losses = torch.zeros(len(batches), dtype=torch.float64, device=self._device.torch)
        for result in self.outputs:
            losses[result.batch_index] += result.loss
        return losses

    def weights(self) -> list[Tensor]:
        """Return the model's trained weights, and any others that the optimizer has."""
        return list(dict.fromkeys([*self.runner.trained_weights(), *trained_by(self.optimizer)]))

    def has_half_weights(self) -> bool:
        return any(map(is_half, self.weights()))

    def zeros_like_gradients(self) -> list[Tensor]:
        return [torch.zeros_like(weight, dtype=exact_dtype(weight)) for weight in self.weights()]

    def norm(self) -> Tensor:
        """Return the global norm of the gradients. The host does not wait for a GPU."""
        norm = total_norm(self._resident())
        offloaded = [gradient.norm() for gradient in self.runner.offloaded_gradients()]
        if offloaded:
            norm = torch.linalg.vector_norm(torch.stack([*offloaded, norm.to(offloaded[0])]))
        return norm

    def scale(self, factor: Tensor | float) -> None:
        """Multiply all the gradients."""
        if isinstance(factor, Tensor):
            scale_gradients(self._resident(), factor)
        else:
            foreach_("mul_", self._resident(), factor)
        for gradient in self.runner.offloaded_gradients():
            gradient.multiply(factor)

    def stepping(self) -> ExitStack:
        """Return a context in which `optimizer.step()` covers offloaded and master weights."""
        if self._sliced:
            return self._sliced.attached()
        return with_masters(self.optimizer)

    def finish(self) -> None:
        """Leave the gradients as plain PyTorch would, once the optimizer has used them."""
        if self._sliced:  # its plan has no room for a copy of a whole gradient
            for weight in filter(is_half, self.weights()):
                weight.grad = None
        narrow_gradients(self.weights(), GrowthCheck(self._device, _GROWTH))

    def _accumulate(
        self,
        batches: Sequence[Any],
        row_weights: Sequence[float] | None,
        key: Key | None,
        *,
        hooks: bool,
    ) -> Tensor:
        weights = self.weights()
        self.runner.drop_gradients()
        widen_gradients(weights)
        broadcast_buffers(self._model, self._ranks)
        with unsynchronised(self._model):
            with suspended_hooks(weights) as hooked, self._keyed(key) as dropout_key:
                if self._offloader:  # a hook needs a whole gradient
                    self._offloader.keep_in_memory(hooked)
                self.outputs = self._run(batches, dropout_key, row_weights)
            sums = self._divide_by_count()
            sum_gradients(weights, self._ranks)
            if hooks:
                run_hooks(hooked)
        return sums

    def _run(
        self, batches: Sequence[Any], key: Key, row_weights: Sequence[float] | None
    ) -> list[Result]:
        try:
            with self._ranks.failing_together(FAILED_ELSEWHERE):
                results = self.runner(batches, key, weights=row_weights)
        except ScrimpError:
            self.runner.drop_gradients()
            raise
        return results

    def _divide_by_count(self) -> Tensor:
        """Make the gradients this rank's share of the mean's. Return the sums over all ranks."""
        own = self.runner.summed(self.outputs)
        sums = own
        if self._ranks.size > 1:
            sums = own.clone()
            self._ranks.sum_(sums)
        if len(self.outputs) != 1:
            self.scale(torch.as_tensor(1 / divisor(sums[1])))
        elif self._ranks.size > 1:  # a single pass has taken the gradient of its own mean
            self.scale(torch.as_tensor(divisor(own[1]) / divisor(sums[1])))
        return sums

    def _resident(self) -> list[Tensor]:
        return [weight.grad for weight in self.weights() if weight.grad is not None]

    @contextmanager
    def _keyed(self, key: Key | None) -> Iterator[Key]:
        """Yield this rank's key. Torch is seeded from a given one, but only inside the block."""
        device = self._device
        state = device.random_state()
        if key is None:
            number = drawn_number()
            # It is put back, so that a model without dropout draws what it always would.
            device.set_random_state(state)
            yield number, self._ranks.rank
            return
        own_key = *key, self._ranks.rank
        device.seed(int(keyed_bits(*own_key)[0]) >> 1)
        try:
            yield own_key
        finally:
            device.set_random_state(state)


def scale_gradients(grads: list[Tensor], scale: Tensor) -> None:
    # On a GPU, one launch covers many tensors only if the factor has their dtype.
    if all(grad.dtype == torch.float32 for grad in grads):
        scale = scale.float()
    foreach_("mul_", grads, scale)
