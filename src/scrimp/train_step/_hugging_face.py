"""The loss of a Hugging Face model, computed in chunks of logits where that gives the same loss.

Nothing here imports transformers: a model is recognised by its behaviour.
"""

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import partial
from typing import Any, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from scrimp.errors import InputError
from scrimp.train_step._head_form import PLAIN, HeadForm
from scrimp.train_step._head_loss import IGNORE_INDEX, HeadLoss, count_labels
from scrimp.train_step._losses import OnTwoRows
from scrimp.train_step._rows import RowBatch
from scrimp.train_step.caching._deferring import computed
from scrimp.train_step.interception._in_place import takes_gradient_in_place
from scrimp.train_step.interception._reductions import Reductions
from scrimp.train_step.long_rows._chunking import LONG_ROWS
from scrimp.train_step.offloading._stream import Stream
from scrimp.train_step.offloading._streamed_loss import Head, labelled, slices_for, token_losses
from scrimp.train_step.restoring._hooks import watches_output
from scrimp.utils._context import IS_TRACING
from scrimp.utils._patching import replaced

MeanLoss = Callable[[Any, int | Tensor], Tensor]

_CHECKED_TOKENS = 8  # of each row; the check makes their logits, so it takes few
_SHORTER_ROW = 3  # labels; with rows of one length, a mean over rows would pass for one over tokens
_LOGIT_SCALE = 10  # a soft cap would not affect small logits
_ROUNDING = 3e-6  # the relative difference that two fp32 cross-entropies of equal logits may have


class _AtTheHead(BaseException):
    """A signal to stop at the output head. Not an `Exception`, so that no model catches it."""


class HuggingFaceLoss:
    """The `Loss` of a model that takes `labels` and returns their mean loss.

    A plug-in may give the `mean_loss` of a batch and its count, to use in place of the model's own.
    With `smoothing`, that is the label-smoothed cross-entropy, which can still be chunked. With
    `count`, the summed loss is divided by what that returns for the batch.
    """

    whole_because = None

    def __init__(
        self,
        model: Any,
        mean_loss: MeanLoss | None = None,
        smoothing: float | None = None,
        count: Callable[[Any], int | Tensor] | None = None,
    ) -> None:
        if not is_hugging_face(model):
            raise InputError(
                f"{type(model).__name__} is not a Hugging Face model, so TrainStep needs loss=: a "
                "function of (model, batch) that returns the summed loss and its count."
            )
        self.function = mean_loss or (lambda batch, _: model(**batch).loss)
        self.chunked = False
        self._model = model
        self._smoothing = smoothing or 0.0
        self._count = count
        self._head: Any = model.get_output_embeddings()
        self._around_head = [module for module in model.modules() if _contains(module, self._head)]
        self._shifted = predicts_next_token(model)
        # Whether the loss is cross-entropy of the head's output in some form, once that is known.
        self._is_plain: bool | None = None
        self._form = PLAIN
        if mean_loss and smoothing is None:
            self._is_plain = False

    def prepare(self, on_two_rows: OnTwoRows) -> None:
        """Find out whether the loss can be chunked."""
        # The chunked loss never makes the logits, so a hook that wants them rules it out.
        is_watched = any(map(watches_output, self._around_head))
        if self._is_plain is None and not is_watched:
            on_two_rows(self._check)
        self.chunked = bool(self._is_plain) and not is_watched

    def costliest(self, batch: RowBatch) -> RowBatch:
        """Return the costliest batch of this shape: no ignored labels, and a mask to apply."""
        rows = _with_all_labels(batch.batch)
        mask = rows.get("attention_mask")
        if _is_tokens(mask) and mask.shape[1] > 1:
            rows["attention_mask"] = F.pad(torch.ones_like(mask[:, 1:]), (0, 1))
        return RowBatch(rows)

    def __call__(self, model: Any, rows: Any, stream: Stream | None) -> tuple[Any, ...]:
        labels = _labels(rows)
        count = count_terms(labels, shifted=self._shifted)
        terms = self._count(rows) if self._count else count
        if self.chunked:
            return self.cross_entropy(rows, _targets(labels, self._shifted), stream), terms
        if isinstance(count, Tensor):  # the mean over no label is NaN, even when multiplied by 0
            rows = {**rows, "labels": labels * (count > 0)}  # with no branch, for a GPU's sake
        return self.function(rows, count).float() * count, terms

    def cross_entropy(self, inputs: Any, targets: Tensor, stream: Stream | None) -> Tensor:
        """Return the summed cross-entropy of each position's logits with its own target."""
        loss_of = partial(self._head_loss, stream=stream)
        long_rows = LONG_ROWS.get()
        if long_rows:
            return long_rows.summed_loss(inputs, targets, self._hidden, loss_of)
        return loss_of(self._hidden(inputs), targets)

    def _check(self, rows: Any) -> None:
        """Compare the model's loss with plain cross-entropy, on a few tokens of two rows."""
        short = _with_all_labels(rows)
        if any(_is_tokens(value) for name, value in short.items() if "input_ids" in name):
            for name, value in short.items():
                if _is_tokens(value):
                    short[name] = value[:, :_CHECKED_TOKENS].clone()
        labels = short["labels"]
        if _is_tokens(labels):
            labels[1:, _SHORTER_ROW:] = IGNORE_INDEX
        with torch.autocast(labels.device.type, enabled=False):
            self._is_plain = self._is_plain_cross_entropy(short)

    def _is_plain_cross_entropy(self, rows: Any) -> bool:
        """Return whether the model's loss is plain cross-entropy, given large random logits."""
        labels = _labels(rows)
        head = self._head
        if type(head) is not nn.Linear or not _is_tokens(labels):
            return False
        if any(w.requires_grad and not takes_gradient_in_place(w) for w in head.parameters()):
            return False
        logits = _LOGIT_SCALE * torch.randn(*labels.shape, head.out_features, device=labels.device)
        added = self._added_bias()
        shapes = []
        form = None

        def large_logits(hidden: Tensor) -> Tensor:
            shapes.append(hidden.shape[:-1])
            return logits.clone()

        with (
            suppress(RuntimeError, ValueError, IndexError),  # a model that cannot take so few
            torch.enable_grad(),
            saved_tensors_hooks(lambda _: None, torch.as_tensor),  # there will be no backward
            replaced(head, "forward", large_logits),
            Reductions() as reductions,
        ):
            own = self._model(**rows).loss
            # If the loss has a gradient, some weight affects it other than through the head.
            # Class weights and other ignored classes need not show in so few tokens.
            if own.requires_grad or reductions.treats_classes_apart or shapes != [labels.shape]:
                return False
            form = PLAIN if added is not None else self._fitted_form(rows, logits.shape)
        if form is None:
            return False
        logits = form.applied_to(logits) if added is None else logits + added
        for shifted in self._shifted, not self._shifted:
            plain = F.cross_entropy(logits.flatten(0, 1), _targets(labels, shifted).flatten())
            if math.isclose(own, plain, rel_tol=_ROUNDING):
                self._shifted = shifted
                self._form = form
                return True
        return False

    def _fitted_form(self, rows: Any, shape: torch.Size) -> HeadForm | None:
        given = HeadForm.trial(shape, _labels(rows).device)
        with replaced(self._head, "forward", lambda _: given.clone()):
            logits = getattr(self._model(**rows), "logits", None)
        return PLAIN if logits is None else HeadForm.fitted(given, logits)

    def _head_loss(self, hidden: Tensor, targets: Tensor, stream: Stream | None) -> Tensor:
        if IS_TRACING.get():  # one term for each position
            return hidden.sum()
        own = HeadLoss(self._head, self._added_bias(), self._smoothing)
        weight = self._head.weight
        slices = slices_for(weight, stream)
        if slices is not stream and self._form == PLAIN:
            return own(computed(hidden), targets)
        head = Head(weight, own.bias(), self._form, slices)
        _, rows, labels = labelled(computed(hidden), targets, head)
        return token_losses(rows, labels, head, self._smoothing).sum()

    def _hidden(self, inputs: Any) -> Tensor:
        return head_input(self._model, self._head, inputs)

    def _added_bias(self) -> Tensor | None:
        """Return the constant that BART and its relatives add to the head's logits, if any."""
        bias = getattr(self._model, "final_logits_bias", None)
        if isinstance(bias, Tensor) and not bias.requires_grad:
            return bias.view(-1)
        return None


def head_input(model: Any, head: nn.Module, inputs: Any) -> Tensor:
    """Run a model as far as its output head, and return the head's input."""
    found = []

    def stop(hidden: Tensor) -> Tensor:
        found.append(hidden)
        raise _AtTheHead

    with suppress(_AtTheHead), replaced(head, "forward", stop):
        model(**inputs)
    return found.pop()


def is_hugging_face(model: object) -> bool:
    return hasattr(model, "config") and hasattr(model, "get_output_embeddings")


def predicts_next_token(model: Any) -> bool:
    """Return whether this is a causal language model, which shifts its labels by one."""
    generates = getattr(model, "can_generate", bool)()
    return bool(generates) and not getattr(model.config, "is_encoder_decoder", False)


def count_terms(labels: Tensor, *, shifted: bool) -> int | Tensor:
    """Return the number of terms that a model's loss averages over."""
    if labels.is_floating_point():
        return len(labels)
    if labels.dim() == 2:
        labels = _targets(labels, shifted)
    return count_labels(labels)


def without_cache(model: nn.Module) -> AbstractContextManager[object]:
    """Turn off the key-value cache, which training does not use and recomputation would extend."""
    return _set_to(model, "use_cache", False)


def without_own_checkpointing(model: nn.Module) -> AbstractContextManager[object]:
    """Turn off transformers' gradient checkpointing, for a pass that recomputes in any case."""
    return _set_to(model, "gradient_checkpointing", False)


def every_layer(model: nn.Module) -> AbstractContextManager[object]:
    """Turn off LayerDrop, so that a measured cost covers every layer."""
    return _set_to(model, "layerdrop", 0.0)


def experts_one_by_one(model: nn.Module) -> AbstractContextManager[object]:
    """Use transformers' plain loop over a mixture's experts.

    Its faster forms give the same result, but sort all the rows' tokens together on the way.
    """
    return _set_to(model, "_experts_implementation_internal", "eager")


def _set_to(model: nn.Module, name: str, value: object) -> ExitStack:
    """Override `name` inside the context on each module and config that has it turned on."""
    owners = {}
    for module in model.modules():
        for owner in module, vars(module).get("config"):
            owners[id(owner)] = owner
    stack = ExitStack()
    for owner in owners.values():
        now = getattr(owner, "__dict__", {}).get(name)
        if type(now) is type(value) and now:
            stack.enter_context(replaced(owner, name, value))
    return stack


def _contains(module: nn.Module, part: object) -> bool:
    return any(inner is part for inner in module.modules())


def _with_all_labels(batch: Any) -> dict[str, Any]:
    """Return a copy of the batch in which no label is ignored."""
    labels = _labels(batch).clamp(min=0)
    return {**batch, "labels": labels}


def _labels(batch: Any) -> Tensor:
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    if not isinstance(labels, Tensor):
        raise InputError(
            'With no loss=, a batch is a dict of the model\'s inputs with a tensor of "labels". '
            "Add them, or pass loss= to TrainStep."
        )
    return labels


def _is_tokens(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.dim() == 2 and not value.is_floating_point()


def _targets(labels: Tensor, shifted: bool) -> Tensor:
    if shifted:
        return F.pad(labels[:, 1:], (0, 1), value=IGNORE_INDEX)
    return labels
