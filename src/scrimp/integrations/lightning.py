"""A callback that keeps a Lightning run inside a memory budget."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import wraps
from inspect import signature
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy
from torch import Tensor

from scrimp.errors import InputError
from scrimp.memory._sizes import Size, check_size
from scrimp.train_step._accumulator import GradientAccumulator, scale_gradients, summed
from scrimp.train_step._budget import Budget
from scrimp.train_step._passes import Result, divisor
from scrimp.train_step._planning import StepPlan
from scrimp.train_step._rows import RowBatch, joined
from scrimp.train_step._runner import BatchRunner, Split
from scrimp.train_step.interception._reductions import Reductions
from scrimp.train_step.restoring._snapshot import replaced
from scrimp.utils._files import replacing
from scrimp.utils._pytree import map_tensors

__all__ = ["MemoryBudget"]

_LOG_OPTIONS = list(signature(LightningModule.log).parameters)[3:]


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
        self._memory, self._split = memory, split
        self._budget: Budget | None = None
        self._steps: dict[str, _Step] = {}
        self._runners: dict[str, BatchRunner] = {}
        self._accumulator: GradientAccumulator | None = None
        self._patches = ExitStack()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
            trainer.strategy.checkpoint_io = _StreamingCheckpointIO()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        strategy = trainer.strategy
        is_plain = isinstance(strategy, SingleDeviceStrategy | DDPStrategy)
        is_plain &= not isinstance(strategy, DeepSpeedStrategy)
        if not (pl_module.automatic_optimization and is_plain) or trainer.scaler:
            raise InputError(
                "MemoryBudget needs automatic optimisation, on one device or with DDP, in fp32 or "
                "bf16. For manual optimisation, call scrimp.TrainStep in training_step."
            )
        step = self._steps["training_step"] = _Step(pl_module, "training_step")
        budget, optimizer = self._budget_of(pl_module), trainer.optimizers[0]
        self._accumulator = GradientAccumulator(
            pl_module, optimizer, budget, step.loss, self._split
        )

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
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

    on_validation_batch_end = on_test_batch_end = on_exception = on_train_batch_end

    def teardown(self, *_: Any, **__: Any) -> None:
        self._patches.close()
        self._steps, self._runners, self._accumulator = {}, {}, None

    def _train(self, batch: Any, every: int, earlier_batches: int) -> Any:
        accumulate, step = self._accumulator, self._steps["training_step"]
        assert accumulate is not None
        weights = accumulate.weights()
        # Lightning adds this batch's gradient to those of earlier ones, so both need room. Zeros
        # hold that room from the first batch on, so that a budget is refused at once if at all.
        earlier = [weight.grad if earlier_batches else None for weight in weights]
        accumulate.runner.drop_gradients()
        zeros = [torch.zeros_like(w) for w in weights if every > 1 and not earlier_batches]
        loss, count = accumulate([batch], hooks=False)
        del zeros
        self.plan, grads = accumulate.runner.plan, {}
        for weight, kept in zip(weights, earlier, strict=True):
            if weight.grad is not None:
                grads[weight] = weight.grad
            weight.grad = kept
        with torch.enable_grad():
            mean = (loss / divisor(count)).float()
            mean = _WithGradients.apply(mean, [*grads.values()], *grads)  # type: ignore[no-untyped-call]
        return step.merged(accumulate.outputs, mean)

    def _patch_evaluation(self, module: LightningModule, name: str) -> None:
        if name not in self._runners:
            step, budget = _Step(module, name), self._budget_of(module)
            self._steps[name] = step
            self._runners[name] = BatchRunner(
                module, module, step.loss, None, budget, self._split, trains=False
            )
        runner = self._runners[name]

        def evaluate(batch: Any) -> Any:
            loss, count = summed(results := runner([batch]), runner)
            return self._steps[name].merged(results, (loss / divisor(count)).float())

        self._patch(name, evaluate)

    def _patch(self, name: str, run: Callable[[Any], Any]) -> None:
        """Put `run` in place of one of the module's steps, for one batch."""
        step = self._steps[name]

        @wraps(step.method)
        def patched(batch: Any, *others: Any, **named: Any) -> Any:
            step.arguments = others, named
            return run(batch)

        self._patches.close()
        self._patches.enter_context(replaced(step.module, name, patched))

    def _budget_of(self, module: LightningModule) -> Budget:
        if self._budget is None:
            self._budget = Budget.of(module, self._memory)._replace(suggests_offload=False)
        return self._budget


class _StreamingCheckpointIO(TorchCheckpointIO):
    """Writes a local checkpoint straight to disk. Lightning first builds it in memory, twice."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        if storage_options is not None or "://" in str(path):
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        target = Path(path).expanduser()
        target.parent.mkdir(parents=True, exist_ok=True)
        with replacing(target) as file:
            torch.save(checkpoint, file)


class _Output(NamedTuple):
    returned: Any
    logged: list[tuple[str, Any, dict[str, Any]]]  # each call of `log`: name, value and options


class _Step:
    """One of a module's steps, as a loss function."""

    def __init__(self, module: LightningModule, name: str) -> None:
        self.module, self.method = module, getattr(module, name)
        self.arguments: tuple[Any, Any] = (), {}
        method = self.method

        # A closure, so that a snapshot finds the hooks and variables that the step can reach.
        def loss(_: Any, batch: Any) -> Result:
            return self._run(method, batch)

        self.loss = loss

    def _run(self, method: Callable[..., Any], batch: Any) -> Result:
        logged: list[tuple[str, Any, dict[str, Any]]] = []

        def log(name: str, value: Any, *others: Any, **options: Any) -> None:
            value = value.detach() if isinstance(value, Tensor) else value
            logged.append((name, value, dict(zip(_LOG_OPTIONS, others, strict=False)) | options))

        count: Tensor | int = RowBatch(batch).count
        with replaced(self.module, "log", log), Reductions() as reductions:
            returned = method(batch, *self.arguments[0], **self.arguments[1])
        mean = _loss_in(returned)
        count = count if (terms := reductions.terms_in(mean)) is None else terms
        if not torch.is_grad_enabled():  # then the check of a split covers all that is logged
            means = [v for _, v, how in logged if _is_number(v) and not _is_sum(how)]
            mean = torch.as_tensor(sum(means, 0.0 if mean is None else mean))
        output = _Output(map_tensors(returned, Tensor.detach), logged)
        return Result(torch.zeros(()) if mean is None else mean * count, count, output)

    def merged(self, results: list[Result], mean: Tensor) -> Any:
        """Log what the micro-batches did, once, and return what the whole batch would have."""
        outputs: list[_Output] = [result.output for result in results]
        if not outputs:
            return None
        total = divisor(sum(result.terms for result in results))
        shares = [result.terms / total for result in results]

        def average(values: list[Any]) -> Any:
            # A micro-batch with no terms has a share of 0, and a mean of NaN.
            pairs = zip(map(torch.as_tensor, values), map(torch.as_tensor, shares), strict=True)
            return sum(torch.where(share > 0, value * share, 0).float() for value, share in pairs)

        for calls in zip(*(output.logged for output in outputs), strict=False):
            name, value, options = calls[-1]
            if len(calls) > 1 and _is_number(value):
                values = [each for _, each, _ in calls]
                value = sum(values) if _is_sum(options) else average(values)
            if options.get("batch_size"):
                options = options | {"batch_size": sum(how["batch_size"] for *_, how in calls)}
            self.module.log(name, value, **options)
        returned = joined([output.returned for output in outputs])
        if _loss_in(returned) is None:
            return returned
        if not mean.requires_grad:
            mean = average([_loss_in(output.returned) for output in outputs])
        return {**returned, "loss": mean} if isinstance(returned, Mapping) else mean


class _WithGradients(torch.autograd.Function):
    """A loss whose backward pass hands over gradients that were computed beforehand."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, grads: list[Tensor], *weights: Tensor) -> Tensor:
        ctx.grads = grads
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None
        scale_gradients(grads, scale)
        return None, None, *grads


def _loss_in(returned: Any) -> Tensor | None:
    loss = returned.get("loss") if isinstance(returned, Mapping) else returned
    return loss if isinstance(loss, Tensor) and loss.numel() == 1 and not loss.dim() else None


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)


def _is_sum(options: Mapping[str, Any]) -> bool:
    return options.get("reduce_fx") in ("sum", torch.sum, sum)
