"""Hugging Face's `Trainer` and `Seq2SeqTrainer`, inside a memory budget."""

import inspect
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers
from accelerate.utils import DistributedType, find_batch_size
from torch import Tensor, nn

from scrimp.errors import BudgetTooSmall, InputError
from scrimp.integrations._offloading_trainer import OffloadingTrainer
from scrimp.memory._sizes import Size, check_size
from scrimp.train_step import (
    BatchRunner,
    Budget,
    Folder,
    FunctionLoss,
    GradientAccumulator,
    HuggingFaceLoss,
    Loss,
    Result,
    RowBatch,
    Split,
    StepPlan,
    count_terms,
    divisor,
    in_eval_mode,
    is_hugging_face,
    joined,
    predicts_next_token,
)
from scrimp.utils._patching import replaced

__all__ = ["Seq2SeqTrainer", "Trainer"]

_Prediction = tuple[Any, Any, Any]  # the loss, the predictions and the labels
_SUPPORTED = DistributedType.NO, DistributedType.MULTI_CPU, DistributedType.MULTI_GPU


class _Predicted(NamedTuple):
    """What an evaluation keeps of a micro-batch."""

    has_loss: bool
    logits: Any


class Trainer(OffloadingTrainer):
    """`transformers.Trainer`, which trains and evaluates inside a memory budget.

    The batches of one update count as a single batch: its loss is their mean over all labels.

    Args:
        *args: The arguments of `transformers.Trainer`.
        memory: The budget for the whole process. None takes 80% of what is available.
        split: As for `TrainStep`.
        offload: As for `TrainStep`.
        **kwargs: Its keyword arguments.

    Attributes:
        plan: How the last training batch was run, or None before the first.

    Raises:
        InputError: `memory` is invalid, or the settings ask for fp16, DeepSpeed, FSDP, or several
            GPUs in one process.
    """

    plan: StepPlan | None = None

    def __init__(
        self,
        *args: Any,
        memory: Size | None = None,
        split: Split = True,
        offload: Folder | None = None,
        **kwargs: Any,
    ) -> None:
        if memory is not None:
            check_size(memory)
        # Another subclass's constructor may already run the model.
        self._memory = memory
        self._split = split
        self._budget: Budget | None = None
        self._accumulator: GradientAccumulator | None = None
        self._accumulated: object = None  # the model and the optimizer that it was made for
        self._evaluators: dict[bool, BatchRunner] = {}  # by whether they keep predictions
        self._waiting: list[Any] = []  # the batches of this update so far
        self._ignore_keys: list[str] | None = None
        self._preprocess: Any = None
        self._rows_ahead: int | None = None  # that this evaluation has yet to predict
        self._rows_kept = 0
        super().__init__(*args, offload=offload, **kwargs)
        is_data_parallel = self.args.n_gpu > 1
        is_supported = self.accelerator.distributed_type in _SUPPORTED
        if self.args.fp16 or is_data_parallel or not is_supported:
            raise InputError(
                "A memory budget does not work with fp16, DeepSpeed, FSDP or DataParallel. Use "
                "bf16 or fp32, and torchrun for several GPUs."
            )

    def generate(self, **inputs: Any) -> Any:
        """Call the model's `generate` in eval mode, inside the budget.

        Args:
            **inputs: The keyword arguments of the model's `generate`.

        Returns:
            What `TrainStep.generate` does.
        """
        self._integrity.require_whole()
        runner = self._evaluator(predicts=False)
        with in_eval_mode(runner.module), self.compute_loss_context_manager():
            return runner.generate(inputs)

    def training_step(
        self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None
    ) -> Tensor:
        """Hold a batch until the update's last, and then set the gradients of them all."""
        self._integrity.require_whole()
        self._waiting.append(inputs)
        if not self.accelerator.sync_gradients:
            return torch.zeros((), device=self.args.device)
        batches = [self._batch_for(each) for each in self._waiting]
        self._waiting = []
        model.train()
        getattr(self.optimizer, "train", lambda: None)()
        optimizer = self._own_optimizer()
        if self._accumulator is None or self._accumulated != (model, optimizer):
            loss = self._loss()
            budget = self._own_budget()
            self._accumulator = GradientAccumulator(model, optimizer, budget, loss, self._split)
            self._accumulated = model, optimizer
        accumulate = self._accumulator
        with self._counting_locally(), self.compute_loss_context_manager():
            loss_sum, count = accumulate(batches)
        self._note_results(batches, accumulate.outputs)
        self._follow(accumulate)
        self.plan = accumulate.runner.plan

        def note_traffic(*_: object) -> None:
            self.plan = accumulate.runner.plan_with_traffic()

        self._patches.enter_context(optimizer.register_step_post_hook(note_traffic))
        return torch.div(loss_sum, divisor(count)).float()

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """Train as `transformers.Trainer` does."""
        self._waiting.clear()  # an earlier call may have stopped in the middle of an update
        try:
            with self._patches:
                return super().train(*args, **kwargs)
        finally:
            if self._accumulator:
                self._accumulator.finish()

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        """Evaluate, applying `preprocess_logits_for_metrics` to each micro-batch."""
        self._preprocess = self.preprocess_logits_for_metrics
        self._rows_ahead = None
        self._rows_kept = 0
        with suppress(TypeError, AttributeError):
            self._rows_ahead = len(dataloader.dataset)
        self._evaluators.pop(True, None)  # it knows the size of the last evaluation's predictions
        if self._generates():
            return super().evaluation_loop(dataloader, *args, **kwargs)
        with replaced(self, "preprocess_logits_for_metrics", None):
            return super().evaluation_loop(dataloader, *args, **kwargs)

    def prediction_step(
        self,
        model: nn.Module,
        inputs: Any,
        prediction_loss_only: bool,
        ignore_keys: list[str] | None = None,
    ) -> _Prediction:
        """Return a batch's mean loss, predictions and labels, computed in micro-batches."""
        inputs = self._prepare_inputs(inputs)
        labels = tuple(inputs.get(name) for name in self.label_names)
        has_labels = bool(labels) and all(each is not None for each in labels)
        if prediction_loss_only and has_labels:
            return self._mean_loss(inputs), None, None
        runner = self._evaluator(predicts=True)
        self._ignore_keys = ignore_keys
        kept_rows = self._rows_to_keep(find_batch_size(inputs))
        try:
            with self._counting_locally():
                results = runner([inputs], kept_rows=kept_rows)
        except BudgetTooSmall as refusal:
            advice = (
                "The predictions of the whole evaluation count as outputs. To keep less, pass "
                "preprocess_logits_for_metrics=, or set batch_eval_metrics."
            )
            raise BudgetTooSmall(f"{refusal}\n{advice}", refusal.minimum_bytes) from None
        loss, count = runner.summed(results)
        mean = (loss / count).float() if results[0].output.has_loss else None
        if prediction_loss_only:
            return mean, None, None
        predictions = joined([result.output.logits for result in results])
        if not has_labels:
            return mean, predictions, None
        if len(labels) == 1:
            return mean, predictions, labels[0]
        return mean, predictions, labels

    def _mean_loss(self, inputs: Any) -> Tensor:
        runner = self._evaluator(predicts=False)
        batches = [self._batch_for(inputs)]
        with self._counting_locally(), self.compute_loss_context_manager():
            results = runner(batches)
        self._note_results(batches, results)
        return torch.div(*runner.summed(results)).float()

    def _batch_for(self, inputs: Any) -> Any:
        """Return the batch on which the loss is to run."""
        return self._prepare_inputs(inputs)

    def _note_results(self, batches: list[Any], results: list[Result]) -> None:
        """Is told of the real passes of the loss, once they have all run."""

    def _stock_prediction(self, model: nn.Module, batch: Any) -> _Prediction:
        return transformers.Trainer.prediction_step(self, model, batch, False, self._ignore_keys)

    def _predicted(self, model: nn.Module, batch: Any, *, shifted: bool) -> Result:
        """The loss function of an evaluation that keeps its predictions."""
        count = _count(batch, shifted=shifted)
        mean, logits, labels = self._stock_prediction(model, batch)
        if self._preprocess and logits is not None:
            logits = self._preprocess(logits, labels)
        if mean is None:
            no_loss = torch.zeros((), device=self.args.device)
            return Result(no_loss, count, _Predicted(has_loss=False, logits=logits))
        return Result(mean * count, count, _Predicted(has_loss=True, logits=logits))

    def _rows_to_keep(self, rows: int) -> int:
        """Return how many more rows' predictions need room. Joining them makes a second copy."""
        args = self.args
        if args.batch_eval_metrics:
            return 2 * rows
        if args.eval_accumulation_steps and args.device.type != "cpu":
            return 2 * rows * args.eval_accumulation_steps
        kept = self._rows_kept
        ahead = max(rows, self._rows_ahead or 0)
        self._rows_kept += rows
        self._rows_ahead = ahead - rows
        return kept + 2 * ahead

    def _evaluator(self, *, predicts: bool) -> BatchRunner:
        model: Any = self.model
        runner = self._evaluators.get(predicts)
        if runner is None or runner.module is not model:
            loss = self._predicting_loss() if predicts else self._loss()
            runner = BatchRunner(model, loss, None, self._own_budget(), self._split, trains=False)
            self._evaluators[predicts] = runner
        return runner

    def _predicting_loss(self) -> Loss:
        return FunctionLoss(partial(self._predicted, shifted=self._shifts()))

    def _loss(self) -> Loss:
        """Return this trainer's loss, as a sum and a count."""
        model: Any = self.model
        shifted = self._shifts()
        count_in = partial(_count, shifted=shifted)

        def mean_loss(batch: Any, count: int | Tensor) -> Tensor:
            wants_count = self.model_accepts_loss_kwargs or self.compute_loss_func
            items: Any = None
            if wants_count and "labels" in batch:
                items = divisor(torch.as_tensor(count))
            mean: Any = self.compute_loss(model, dict(batch), num_items_in_batch=items)
            return torch.as_tensor(mean)

        def loss(_: nn.Module, batch: Any) -> tuple[Tensor, int | Tensor]:
            count = count_in(batch)
            return mean_loss(batch, count) * count, count

        if not is_hugging_face(model) or self.label_names != ["labels"]:
            return FunctionLoss(loss)
        stock_count = count_in if shifted != predicts_next_token(model) else None
        overrides_loss = type(self).compute_loss is not transformers.Trainer.compute_loss
        if self.compute_loss_func or overrides_loss:
            return HuggingFaceLoss(model, mean_loss, count=stock_count)
        if self.label_smoother:
            return HuggingFaceLoss(model, mean_loss, self.label_smoother.epsilon, stock_count)
        return HuggingFaceLoss(model, count=stock_count)

    def _shifts(self) -> bool:
        """Return whether the count of a loss's terms leaves out each row's first label."""
        return predicts_next_token(self.model) and not self._counts_first_labels()

    def _counts_first_labels(self) -> bool:
        """Return whether the stock trainer's mean counts each row's first label.

        A causal model never predicts that label, but for some, such as GPT-2, it is counted.
        """
        model: Any = self.model
        row = {"labels": torch.zeros(1, 2, dtype=torch.long)}
        with self._counting_locally():
            counted = self.get_batch_samples(iter([row]), 1, torch.device("cpu"))[1]
        if counted is None or counted == 1:
            return False
        if self.compute_loss_func:
            return True
        if self.label_smoother:
            return "num_items_in_batch" in inspect.signature(self.label_smoother).parameters
        # Only a model that calls transformers' own loss function divides by the count it is given.
        kinds = type(getattr(model, "get_base_model", lambda: model)()).__mro__
        forwards = (inspect.unwrap(vars(k)["forward"]) for k in kinds if "forward" in vars(k))
        return any("loss_function" in forward.__code__.co_names for forward in forwards)

    def _generates(self) -> bool:
        return False

    def _own_budget(self) -> Budget:
        model: Any = self.model
        offloader = self._budget.offloader if self._budget else None
        is_for_another = offloader is not None and offloader.module is not model
        if self._budget is None or is_for_another:
            self._budget = Budget.of(model, self._memory, self._offload)
        return self._budget

    def _runner(self) -> BatchRunner:
        return self._evaluator(predicts=False)

    def _counting_locally(self) -> AbstractContextManager[None]:
        """Ranks may split their batches differently, so they must not talk in a micro-batch."""
        return replaced(self.args, "average_tokens_across_devices", False)


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):
    """`transformers.Seq2SeqTrainer`, which also generates inside the budget.

    Args:
        *args: The arguments of `transformers.Seq2SeqTrainer`.
        memory: The budget for the whole process. None takes 80% of what is available.
        split: As for `TrainStep`.
        offload: As for `TrainStep`.
        **kwargs: Its keyword arguments.

    Raises:
        InputError: As for `Trainer`.
    """

    def prediction_step(
        self,
        model: nn.Module,
        inputs: Any,
        prediction_loss_only: bool,
        ignore_keys: list[str] | None = None,
        **gen_kwargs: Any,
    ) -> _Prediction:
        """Return a batch's mean loss, generated tokens or predictions, and labels."""
        if prediction_loss_only or not self._generates():
            return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)
        loss = self._mean_loss(self._prepare_inputs(inputs)) if "labels" in inputs else None
        runner = self._evaluator(predicts=False)
        own = self.model

        def budgeted(**options: Any) -> Any:
            options.pop("labels", None)
            with replaced(own, "generate", real):
                return runner.generate(options)

        def known_loss(**_: Any) -> dict[str, Any]:
            return {"loss": loss}

        # transformers pads the tokens and the labels. It uses `model` only for the loss.
        real = getattr(own, "generate", None)
        with replaced(own, "generate", budgeted), replaced(self, "label_smoother", None):
            step: Any = transformers.Seq2SeqTrainer.prediction_step
            found: _Prediction = step(self, known_loss, inputs, False, ignore_keys, **gen_kwargs)
        return found

    def _generates(self) -> bool:
        return bool(getattr(self.args, "predict_with_generate", False))


def _count(batch: Any, *, shifted: bool) -> int | Tensor:
    """Return the number of terms in a batch's loss: its labels, or else its rows."""
    if isinstance(batch.get("labels"), Tensor):
        return count_terms(batch["labels"], shifted=shifted)
    return RowBatch(batch).count
