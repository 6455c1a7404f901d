"""Gradient accumulation over the batches of one update. It does not step the optimizer."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from scrimp.errors import ScrimpError
from scrimp.memory._foreach import foreach_
from scrimp.memory._sizes import MIB, budget_too_small
from scrimp.ops._dropout import drawn_number
from scrimp.sparse._clipping import total_norm
from scrimp.train_step._budget import Budget
from scrimp.train_step._passes import Loss, Result, divisor
from scrimp.train_step._precision import is_half, narrow_gradients, widen_gradients
from scrimp.train_step._replicas import Replicas
from scrimp.train_step._runner import BatchRunner, Split
from scrimp.train_step.offloading._sliced_step import SlicedStep
from scrimp.train_step.probing._optimizer_cost import trained_by
from scrimp.train_step.probing._pressure import GrowthCheck
from scrimp.train_step.restoring._hooks import run_hooks, suspended_hooks
from scrimp.train_step.stepping._masters import keep_precision_on_load, with_masters
from scrimp.utils._keys import keyed_bits

_GROWTH = 8 * MIB  # of freed gradients that the allocator may keep; the reserve covers it


class GradientAccumulator:
    """Sets a model's gradients to those of the mean loss over some batches and over all ranks."""

    def __init__(
        self, model: nn.Module, optimizer: Optimizer, budget: Budget, loss: Loss, split: Split
    ) -> None:
        self._replicas, self._optimizer = Replicas(model), optimizer
        module = self._replicas.module
        self._offloader, self._sliced = budget.offloader, None
        if budget.offloader:
            budget.offloader.optimizer = optimizer
            self._sliced = SlicedStep(budget.offloader, optimizer)
        if any(map(is_half, trained_by(optimizer))):
            keep_precision_on_load(optimizer)
        self.runner = BatchRunner(model, module, loss, optimizer, budget, split, trains=True)
        self.outputs: list[Result] = []  # of this rank's micro-batches

    def __call__(
        self, batches: Sequence[Any], key: tuple[int, ...] | None = None, *, hooks: bool = True
    ) -> Tensor:
        """Return the summed loss and its count, in one tensor on the device.

        A `key` decides dropout and torch's other draws. Without one, torch's generator does. The
        weights' gradient hooks run once, on the finished gradient, unless the caller runs them
        itself and passes `hooks=False`.
        """
        replicas, weights = self._replicas, self.weights()
        self.runner.drop_gradients()
        widen_gradients(weights)
        replicas.broadcast_buffers()
        with replicas.apart():
            with suspended_hooks(weights) as hooked, self._keyed(key):
                if self._offloader:
                    self._offloader.hooked = set(hooked)
                self.outputs = results = on_all_ranks(self.runner, batches, replicas)
            local = summed(results, self.runner)
            sums = replicas.sum(local)
            if len(results) != 1 or sums is not local:  # one result's are those of its own mean
                scale = (divisor(local[1]) if len(results) == 1 else 1) / divisor(sums[1])
                self.scale(torch.as_tensor(scale))
            replicas.sum_gradients(weights)
            run_hooks(hooked if hooks else ())
        return sums

    def norm(self) -> Tensor:
        """Return the global norm of the gradients. The host does not wait for a GPU."""
        norm = total_norm(self._resident())
        if norms := [gradient.norm() for gradient in self.runner.offloaded_gradients()]:
            return torch.linalg.vector_norm(torch.stack([*norms, norm.to(norms[0])]))  # type: ignore[no-any-return]
        return norm

    def scale(self, factor: Tensor | float) -> None:
        """Multiply all the gradients."""
        if isinstance(factor, Tensor):
            scale_gradients(self._resident(), factor)
        else:
            foreach_("mul_", self._resident(), factor)
        for gradient in self.runner.offloaded_gradients():
            gradient.scale = gradient.scale * factor

    def stepping(self) -> ExitStack:
        """Return a context in which `optimizer.step()` covers offloaded and master weights."""
        return self._sliced.attached() if self._sliced else with_masters(self._optimizer)

    def finish(self) -> None:
        """Leave the gradients as plain PyTorch would, once the optimizer has used them."""
        if self._sliced:  # its plan has no room for a copy of a whole gradient
            for weight in filter(is_half, self.weights()):
                weight.grad = None
        narrow_gradients(self.weights(), GrowthCheck(self.runner.passes.device, _GROWTH))

    def _resident(self) -> list[Tensor]:
        return [weight.grad for weight in self.weights() if weight.grad is not None]

    def weights(self) -> list[Tensor]:
        return list(
            dict.fromkeys([*self.runner.passes.trained_weights(), *trained_by(self._optimizer)])
        )

    @contextmanager
    def _keyed(self, key: tuple[int, ...] | None) -> Iterator[None]:
        """Seed torch from `key` inside the block, and leave the caller's random state alone."""
        passes = self.runner.passes
        state = passes.device.random_state()
        if key is None:
            # The number is put back, so that a model without dropout draws what it always would.
            passes.dropout_key = drawn_number(), self._replicas.rank
            passes.device.set_random_state(state)
            yield
            return
        passes.dropout_key = *key, self._replicas.rank
        passes.device.seed(int(keyed_bits(*passes.dropout_key)[0]) >> 1)
        try:
            yield
        finally:
            passes.device.set_random_state(state)


def on_all_ranks(runner: BatchRunner, batches: Sequence[Any], replicas: Replicas) -> list[Result]:
    """Run the batches. If any rank fails, all raise, so that none waits."""
    failure, results = None, []
    try:
        results = runner(batches)
    except ScrimpError as error:
        failure = error
    own = getattr(failure, "minimum_bytes", 0)
    failed, minimum = replicas.reduce([failure is not None, own], "MAX")
    if not failed:
        return results
    runner.drop_gradients()
    if failure and own == minimum:
        raise failure
    if minimum:
        raise budget_too_small("Another rank", int(minimum), None)
    raise ScrimpError("The update failed on another rank. Its own output has the cause.")


def summed(results: list[Result], runner: BatchRunner) -> Tensor:
    """Return the sum of the losses and the sum of the counts, in one tensor on the device."""
    sums = torch.zeros(2, dtype=torch.float64, device=runner.passes.device.torch)
    for result in results:
        sums[0].add_(result.loss)
        sums[1].add_(result.terms)
    return sums


def scale_gradients(grads: list[Tensor], scale: Tensor) -> None:
    # On a GPU, one launch covers many tensors only if the factor has their dtype.
    in_fp32 = all(grad.dtype == torch.float32 for grad in grads)
    foreach_("mul_", grads, scale.float() if in_fp32 else scale)
