"""A callback that keeps a Lightning run inside a memory budget."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import wraps
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from scrimp.distributed._group import Ranks
from scrimp.errors import InputError
from scrimp.integrations._lightning_checkpoints import StreamingCheckpointIO, loading_in_slices
from scrimp.integrations._lightning_step import Step
from scrimp.memory._sizes import Size, check_size
from scrimp.train_step import (
    BatchRunner,
    Budget,
    GradientAccumulator,
    Integrity,
    Split,
    StepPlan,
    divisor,
    ranks_of,
    scale_gradients,
    sum_gradients,
)
from scrimp.utils._patching import replaced

__all__ = ["MemoryBudget"]


class MemoryBudget(Callback):
    """Runs a `LightningModule`'s training, validation and test steps inside a memory budget.

    Each step is called on micro-batches. Lightning gets the whole batch's loss, gradient and logged
    values, and then clips, accumulates and steps as usual.

    Args:
        memory: The budget for the whole process. None takes 80% of what is available.
        split: As for `TrainStep`.

    Attributes:
        plan: How the last training batch was run, or None before the first.

    Raises:
        InputError: `memory` is invalid. When training starts: the module optimises manually, or
            the trainer uses a gradient scaler, or a strategy other than one device or DDP.
    """

    plan: StepPlan | None = None

    def __init__(self, memory: Size | None = None, *, split: Split = True) -> None:
        if memory is not None:
            check_size(memory)
        self._memory = memory
        self._split = split
        self._budget: Budget | None = None
        self._steps: dict[str, Step] = {}
        self._runners: dict[str, BatchRunner] = {}
        self._accumulator: GradientAccumulator | None = None
        self._integrity = Integrity()
        self._ranks: Ranks | None = None  # if the gradients are not DDP's to average
        # What is changed for one batch, for the training, and for the whole of a stage.
        self._patches = ExitStack()
        self._training_patches = ExitStack()
        self._stage_patches = ExitStack()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
            trainer.strategy.checkpoint_io = StreamingCheckpointIO()
        self._stage_patches.enter_context(loading_in_slices(trainer.strategy))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        strategy = trainer.strategy
        is_plain = isinstance(strategy, SingleDeviceStrategy | DDPStrategy)
        is_plain &= not isinstance(strategy, DeepSpeedStrategy)
        if not (pl_module.automatic_optimization and is_plain) or trainer.scaler:
            raise InputError(
                "MemoryBudget needs automatic optimisation, on one device or with DDP, in fp32 or "
                "bf16. For manual optimisation, call scrimp.TrainStep in training_step."
            )
        step = Step(pl_module, "training_step")
        self._steps["training_step"] = step
        budget = self._budget_of(pl_module)
        optimizer = trainer.optimizers[0]
        self._accumulator = GradientAccumulator(
            pl_module, optimizer, budget, step.loss, self._split
        )
        self._training_patches.callback(self._accumulator.finish)
        self._training_patches.enter_context(self._integrity.guarding(optimizer))
        self._training_patches.enter_context(self._accumulator.stepping())
        # DDP's buffers have the weights' own type, so they cannot take an fp32 gradient.
        has_halves = self._accumulator.has_half_weights()
        if has_halves and isinstance(strategy.model, DistributedDataParallel):
            self._ranks = ranks_of(strategy.model)
            self._training_patches.enter_context(strategy.model.no_sync())

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._training_patches.close()

    def on_save_checkpoint(self, *_: Any, **__: Any) -> None:
        self._integrity.require_whole()

    def on_load_checkpoint(self, *_: Any, **__: Any) -> None:
        self._integrity = Integrity()

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._integrity.require_whole()
        every = trainer.accumulate_grad_batches
        self._patch("training_step", lambda rows: self._train(rows, every, batch_idx % every))

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any
    ) -> None:
        self._patch_evaluation(pl_module, "validation_step")

    def on_test_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any
    ) -> None:
        self._patch_evaluation(pl_module, "test_step")

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self._patches.close()

    on_validation_batch_end = on_test_batch_end = on_train_batch_end

    def teardown(self, *_: Any, **__: Any) -> None:
        for patches in self._patches, self._training_patches, self._stage_patches:
            patches.close()
        self._steps = {}
        self._runners = {}
        self._accumulator = None
        self._ranks = None

    on_exception = teardown  # Lightning does not call that one after an error

    def _train(self, batch: Any, every: int, earlier_batches: int) -> Any:
        accumulate = self._accumulator
        assert accumulate is not None
        weights = accumulate.weights()
        # Lightning adds this batch's gradient to those of earlier ones, so both need room. Zeros
        # hold that room from the first batch on, so that a budget is refused at once if at all.
        earlier = [weight.grad if earlier_batches else None for weight in weights]
        accumulate.runner.drop_gradients()
        is_first_of_several = every > 1 and not earlier_batches
        zeros = accumulate.zeros_like_gradients() if is_first_of_several else []
        loss, count = accumulate([batch], hooks=False)
        del zeros
        if self._ranks:
            sum_gradients(weights, self._ranks)
            accumulate.scale(1 / self._ranks.size)
        self.plan = accumulate.runner.plan
        grads = {}
        for weight, kept in zip(weights, earlier, strict=True):
            if weight.grad is not None:
                grads[weight] = weight.grad
            weight.grad = kept
        with torch.enable_grad():
            mean = (loss / divisor(count)).float()
            mean = _WithGradients.apply(mean, [*grads.values()], *grads)  # type: ignore[no-untyped-call]
        return self._steps["training_step"].merged(accumulate.outputs, mean)

    def _patch_evaluation(self, module: LightningModule, name: str) -> None:
        if name not in self._runners:
            step = Step(module, name)
            budget = self._budget_of(module)
            self._steps[name] = step
            self._runners[name] = BatchRunner(
                module, step.loss, None, budget, self._split, trains=False
            )
        runner = self._runners[name]

        def evaluate(batch: Any) -> Any:
            results = runner([batch])
            loss, count = runner.summed(results)
            return self._steps[name].merged(results, (loss / divisor(count)).float())

        self._patch(name, evaluate)

    def _patch(self, name: str, run: Callable[[Any], Any]) -> None:
        """Put `run` in place of one of the module's steps, for one batch."""
        step = self._steps[name]

        @wraps(step.method)
        def patched(batch: Any, *others: Any, **named: Any) -> Any:
            step.bind(others, named)
            return run(batch)

        self._patches.close()
        self._patches.enter_context(replaced(step.module, name, patched))

    def _budget_of(self, module: LightningModule) -> Budget:
        if self._budget is None:
            self._budget = replace(Budget.of(module, self._memory), suggests_offload=False)
        return self._budget


class _WithGradients(torch.autograd.Function):
    """A loss whose backward pass hands over gradients that were computed beforehand."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, grads: list[Tensor], *weights: Tensor) -> Tensor:
        ctx.grads = grads
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        grads = ctx.grads
        ctx.grads = None  # autograd copies a gradient that anything else still holds
        scale_gradients(grads, scale)
        return None, None, *grads
