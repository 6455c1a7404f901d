"""TRL's `SFTTrainer` and `DPOTrainer`, inside a memory budget."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from trl.trainer import dpo_config, dpo_trainer, sft_trainer

from scrimp.errors import InputError
from scrimp.integrations._trl_internals import (
    Metrics,
    loading_into,
    logging_the_rest,
    muted,
    repeating,
    scoring_by_slices,
)
from scrimp.integrations.transformers import Trainer
from scrimp.memory._sizes import Size
from scrimp.train_step import (
    BatchRunner,
    Budget,
    Folder,
    FunctionLoss,
    GradientAccumulator,
    Loss,
    Result,
    RowBatch,
    Split,
    Stream,
    joined,
    move_resident,
)
from scrimp.utils._patching import replaced

__all__ = ["DPOTrainer", "SFTTrainer"]

_REFERENCE = "scrimp_reference"  # in a batch, the reference model's log-probability of each token
_SUMS = "ref_chosen_logps", "ref_rejected_logps"  # under which TRL takes them ready made
_ROUNDING = 1e-4


class _Computed(NamedTuple):
    """What a call of `compute_loss` has got from the model, and would have logged."""

    outputs: list[Any]
    metrics: Metrics


class _ScoringLoss(FunctionLoss):
    """A function of a batch and of the pass's stream, measured as if every token were scored."""

    def costliest(self, batch: RowBatch) -> RowBatch:
        rows = dict(batch.batch)
        if "labels" in rows:
            rows["labels"] = rows["labels"].clamp(min=0)
        if "completion_mask" in rows:
            rows["completion_mask"] = torch.ones_like(rows["completion_mask"])
        mask = rows.get("attention_mask")
        if mask is not None:  # one with no padding would not be applied
            rows["attention_mask"] = F.pad(torch.ones_like(mask[:, 1:]), (0, 1))
        return RowBatch(rows)

    def __call__(self, model: Any, rows: Any, stream: Stream | None) -> tuple[Any, ...]:
        return self.function(model, rows, stream)  # type: ignore[call-arg]


class _TrlTrainer(Trainer):
    """Runs TRL's own `compute_loss` on whole batches, while the model takes them in pieces.

    A pass may be a trial, or may start again, so it logs nothing. The metrics come afterwards, from
    a second call that is given the same outputs.
    """

    _stock: ClassVar[Any]

    def __init__(
        self,
        *args: Any,
        memory: Size | None = None,
        split: Split = True,
        offload: Folder | None = None,
        **kwargs: Any,
    ) -> None:
        self._items: Any = None  # the count of labels that the stock trainer would pass on
        self._factor = 1.0
        loading: AbstractContextManager[None] = nullcontext()
        if offload is not None:
            loading = loading_into(offload, sys.modules[self._stock.__module__])
        with loading:
            super().__init__(*args, memory=memory, split=split, offload=offload, **kwargs)

    def training_step(
        self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None
    ) -> Tensor:
        """Weigh the update's batches as the stock trainer does."""
        self._items = num_items_in_batch
        self._factor = len(self._waiting) + 1.0  # which undoes the mean over them
        if not self._scales_its_loss():
            self._factor /= self.current_gradient_accumulation_steps
        return super().training_step(model, inputs, num_items_in_batch)

    def prediction_step(
        self,
        model: nn.Module,
        inputs: Any,
        prediction_loss_only: bool,
        ignore_keys: list[str] | None = None,
    ) -> tuple[Any, Any, Any]:
        """Return a batch's loss and, unless only that is wanted, its logits and its labels."""
        self._items = None
        self._factor = 1.0
        inputs = self._prepare_inputs(inputs)
        loss = self._mean_loss(inputs)
        if prediction_loss_only:
            return loss, None, None
        _, logits, _ = super().prediction_step(model, inputs, False, ignore_keys)
        return loss, logits, _labels(inputs)

    def _stock_prediction(self, model: nn.Module, batch: Any) -> tuple[Any, Any, Any]:
        names = "input_ids", "attention_mask", "position_ids"
        logits = model(**{name: batch[name] for name in names if name in batch}).logits
        return None, logits, _labels(batch)

    def _loss(self) -> Loss:
        return _ScoringLoss(self._whole_loss, "TRL's loss takes the whole batch")  # type: ignore[arg-type]

    def _whole_loss(self, model: nn.Module, batch: Any, stream: Stream | None) -> Result:
        with (
            muted(self) as metrics,
            scoring_by_slices(self.model, stream) as outputs,
            self._given(batch) as inputs,
        ):
            loss: Any = self.compute_loss(model, inputs, num_items_in_batch=self._items)
        return Result(self._factor * loss, 1, _Computed(outputs, metrics))

    def _note_results(self, batches: list[Any], results: list[Result]) -> None:
        for batch, result in zip(batches, results, strict=True):
            outputs, metrics = result.output
            with logging_the_rest(self, metrics):
                if outputs:  # a subclass's loss may have done without TRL's
                    self._log_metrics(batch, outputs)

    def _log_metrics(self, batch: Any, outputs: list[Any]) -> None:
        with (
            repeating(self.model, outputs),
            # With these, the model would be asked for logits, which no metric needs.
            replaced(self, "compute_loss_func", None),
            replaced(self, "label_smoother", None),
            self._given(batch) as inputs,
        ):
            self._stock.compute_loss(self, self.model, inputs)

    @contextmanager
    def _given(self, batch: Any) -> Iterator[dict[str, Any]]:
        """Yield the inputs for `compute_loss`."""
        yield dict(batch)

    def _scales_its_loss(self) -> bool:
        """Return whether `compute_loss` has divided by the size of the whole update."""
        stated: bool | None = getattr(self, "loss_is_scaled_for_ga", None)
        if stated is not None:
            return stated
        has_the_count = self.model_accepts_loss_kwargs and self._items is not None
        return has_the_count or self.compute_loss_func is not None

    def _counting_locally(self) -> AbstractContextManager[None]:
        """The count over all ranks was taken before the batch, so nothing has to be hidden."""
        return nullcontext()


class SFTTrainer(_TrlTrainer, sft_trainer.SFTTrainer):
    """`trl.SFTTrainer`, which trains and evaluates inside a memory budget.

    Args:
        *args: The arguments of `trl.SFTTrainer`.
        memory: The budget for the whole process. None takes 80% of what is available.
        split: False keeps the model from taking a batch or a row in pieces.
        offload: As for `TrainStep`. A model that is given by its name is loaded into it.
        **kwargs: Its keyword arguments.

    Raises:
        InputError: As for `scrimp.integrations.transformers.Trainer`.
    """

    _stock = sft_trainer.SFTTrainer


class DPOTrainer(_TrlTrainer, dpo_trainer.DPOTrainer):
    """`trl.DPOTrainer`, which trains and evaluates inside a memory budget.

    The reference model counts in the budget. With `offload`, it stays outside memory.

    Args:
        *args: The arguments of `trl.DPOTrainer`.
        memory: The budget for the whole process. None takes 80% of what is available.
        split: False keeps the model from taking a batch or a row in pieces.
        offload: As for `TrainStep`. A model that is given by its name is loaded into it.
        **kwargs: Its keyword arguments.

    Raises:
        InputError: As for `scrimp.integrations.transformers.Trainer`, or `offload` is given with
            `sync_ref_model` or `precompute_ref_log_probs`.
    """

    _stock: ClassVar[Any] = dpo_trainer.DPOTrainer

    def __init__(
        self,
        *args: Any,
        memory: Size | None = None,
        split: Split = True,
        offload: Folder | None = None,
        **kwargs: Any,
    ) -> None:
        given = *args, *kwargs.values()
        settings = [each for each in given if isinstance(each, dpo_config.DPOConfig)]
        for name in "sync_ref_model", "precompute_ref_log_probs":
            if offload is not None and any(getattr(each, name) for each in settings):
                raise InputError(
                    f"{name} would bring a whole model into memory. Leave out it or offload=."
                )
        self._scorers: dict[nn.Module, BatchRunner] = {}
        self._idle_updates = 0  # the first ones, if their learning rate was 0
        super().__init__(*args, memory=memory, split=split, offload=offload, **kwargs)

    def compute_ref_log_probs(self, model: Any, inputs: Any) -> Any:
        """Return what TRL's own method does, from as many rows at a time as fit."""
        module = self.accelerator.unwrap_model(model)
        return self._sums(partial(self._scored, module), inputs)

    def _sums(self, model: Callable[..., Any], batch: Any) -> tuple[Tensor, Tensor]:
        """Return the log-probabilities of the chosen and the rejected answers under a `model`."""
        sums: tuple[Tensor, Tensor] = self._stock.compute_ref_log_probs(self, model, batch)
        return sums

    def _log_metrics(self, batch: Any, outputs: list[Any]) -> None:
        """A policy that is still its reference has rewards of exactly 0, so none counts as won.

        The two may have been run in other pieces, and then rounding would pick the winners.
        """
        if self.state.global_step > self._idle_updates:
            return super()._log_metrics(batch, outputs)
        own = self._sums(lambda **_: outputs[0], batch)
        reference = self._reference_sums(batch, outputs)
        if not torch.allclose(torch.cat(own), torch.cat(reference), rtol=_ROUNDING):
            return super()._log_metrics(batch, outputs)
        with replaced(self, "precompute_ref_logps", True):
            return super()._log_metrics(batch | dict(zip(_SUMS, own, strict=True)), outputs)

    def _reference_sums(self, batch: Any, outputs: list[Any]) -> tuple[Tensor, Tensor]:
        if self.precompute_ref_logps:
            return batch[_SUMS[0]], batch[_SUMS[1]]
        found = _reference_output(batch) if _REFERENCE in batch else outputs[-1]
        return self._sums(lambda **_: found, batch)

    def _follow(self, accumulate: GradientAccumulator) -> None:
        super()._follow(accumulate)
        is_idle = not any(group["lr"] for group in accumulate.optimizer.param_groups)
        if is_idle and self.state.global_step == self._idle_updates:
            self._idle_updates += 1

    def _batch_for(self, inputs: Any) -> Any:
        """Run the reference model first, so that it and the policy can use the same memory."""
        batch = super()._batch_for(inputs)
        if self.ref_model is None or self.precompute_ref_logps:
            return batch
        module: nn.Module = self.ref_model
        found = []

        def reference(**call: Any) -> Any:
            found.append(self._scored(module, **call))
            return found[-1]

        self._sums(reference, batch)
        # With as many positions as the rest of the batch, it can be shortened along with them.
        return {**batch, _REFERENCE: F.pad(found[0].log_probs, (1, 0))}

    @contextmanager
    def _given(self, batch: Any) -> Iterator[dict[str, Any]]:
        if _REFERENCE not in batch:
            yield dict(batch)
            return
        with replaced(self, "ref_model", lambda **_: _reference_output(batch)):
            yield {name: value for name, value in batch.items() if name != _REFERENCE}

    def _scored(self, module: nn.Module, /, **call: Any) -> SimpleNamespace:
        if module not in self._scorers:
            self._scorers[module] = self._scorer(module)
        results = self._scorers[module]([call])
        return SimpleNamespace(log_probs=joined([result.output for result in results]))

    def _scorer(self, module: nn.Module) -> BatchRunner:
        if self._streams():
            move_resident(module, self.args.device)
        budget = Budget.of(module, self._memory, self._offload)
        loss = _ScoringLoss(_log_probabilities)  # type: ignore[arg-type]
        runner = BatchRunner(module, loss, None, budget, self._split, trains=False)
        runner.offload_for_good()
        return runner


def _log_probabilities(model: nn.Module, call: Any, stream: Stream | None) -> Result:
    with scoring_by_slices(model, stream):
        found = model(**call).log_probs
    return Result(found.sum(), len(found), found)


def _reference_output(batch: Any) -> SimpleNamespace:
    return SimpleNamespace(log_probs=batch[_REFERENCE][:, 1:])


def _labels(batch: Any) -> Any:
    return batch.get("labels", batch["input_ids"])
