"""The loss of a Hugging Face model, computed in chunks of logits where that gives the same loss.

Nothing here imports transformers: a model is recognised by its behaviour.
"""

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Any, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from scrimp.errors import InputError
from scrimp.train_step._head_loss import IGNORE_INDEX, HeadLoss, count_labels
from scrimp.train_step.interception._in_place import takes_gradient_in_place
from scrimp.train_step.interception._reductions import Reductions
from scrimp.train_step.offloading._stream import Stream
from scrimp.train_step.offloading._streamed_loss import streamed_loss
from scrimp.train_step.restoring._hooks import watches_output
from scrimp.train_step.restoring._snapshot import replaced
from scrimp.utils._context import IS_TRACING

MeanLoss = Callable[[Any, int | Tensor], Tensor]
_CHECKED_TOKENS = 8


class _AtTheHead(BaseException):
    """A signal to stop at the output head. Not an `Exception`, so that no model catches it."""


class HuggingFaceLoss:
    """The default `loss=`, for a model that takes `labels` and returns their mean loss.

    A plug-in may give the `mean_loss` of a batch and its count, to use in place of the model's own.
    With `smoothing`, that is the label-smoothed cross-entropy, which can still be chunked. With
    `count`, the summed loss is divided by what that returns for the batch.
    """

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
        self._model, self._smoothing, self._count = model, smoothing or 0.0, count
        self.mean_loss = mean_loss or (lambda batch, _: model(**batch).loss)
        self._head: Any = model.get_output_embeddings()
        self._around_head = [
            m for m in model.modules() if any(c is self._head for c in m.modules())
        ]
        self._shifted = predicts_next_token(model)
        # Whether the loss is plain cross-entropy of the head's logits, once that is known.
        self._is_plain: bool | None = False if mean_loss and smoothing is None else None
        self.chunked = False
        self.stream: Stream | None = None  # of the pass that is running, if it has one

    def is_checked(self) -> bool:
        """Set `chunked` for the next batch. Return False if that needs a call of `check` first."""
        # The chunked loss never makes the logits, so a hook that wants them rules it out.
        is_watched = any(map(watches_output, self._around_head))
        self.chunked = bool(self._is_plain) and not is_watched
        return is_watched or self._is_plain is not None

    def check(self, rows: Any) -> None:
        """Find out whether the loss can be chunked, from a few tokens of a batch of two rows."""
        short = {**rows, "labels": _labels(rows).clamp(min=0)}
        if any(_is_tokens(value) for name, value in short.items() if "input_ids" in name):
            short |= {n: v[:, :_CHECKED_TOKENS].clone() for n, v in short.items() if _is_tokens(v)}
        if _is_tokens(labels := short["labels"]):
            labels[1:, 3:] = IGNORE_INDEX  # or a mean over sentences would pass for one over tokens
        with torch.autocast(labels.device.type, enabled=False):
            self.chunked = self._is_plain = self._is_plain_cross_entropy(short)

    def _is_plain_cross_entropy(self, rows: Any) -> bool:
        """Return whether the model's loss is plain cross-entropy of its head's logits.

        The head is made to return large random logits, as a soft cap would not affect small ones.
        """
        labels, head = _labels(rows), self._head
        if type(head) is not nn.Linear or not _is_tokens(labels):
            return False
        if any(w.requires_grad and not takes_gradient_in_place(w) for w in head.parameters()):
            return False
        logits = 10 * torch.randn(*labels.shape, head.out_features, device=labels.device)
        found, added = [], self._added_bias()

        def large_logits(hidden: Tensor) -> Tensor:
            found.append(hidden.shape[:-1])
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
            is_other = own.requires_grad or reductions.treats_classes_apart
            for shifted in () if is_other else (self._shifted, not self._shifted):
                targets = _targets(labels, shifted).flatten()
                plain = F.cross_entropy(
                    (logits if added is None else logits + added).flatten(0, 1), targets
                )
                if found == [labels.shape] and math.isclose(own, plain, rel_tol=3e-6):
                    self._shifted = shifted
                    return True
        return False

    def costliest(self, batch: Any) -> Any:
        """Return the costliest batch of this shape: no ignored labels, and a mask to apply."""
        labels = _labels(batch).clamp(min=0)
        found: dict[str, Any] = {**batch, "labels": labels}
        if _is_tokens(mask := found.get("attention_mask")) and mask.shape[1] > 1:
            found["attention_mask"] = F.pad(torch.ones_like(mask[:, 1:]), (0, 1))
        return found

    def __call__(self, _: object, batch: Any) -> tuple[Tensor, int | Tensor]:
        labels = _labels(batch)
        count = count_terms(labels, shifted=self._shifted)
        divisor = self._count(batch) if self._count else count
        if self.chunked:
            return self._head_loss(self._hidden(batch), _targets(labels, self._shifted)), divisor
        if isinstance(count, Tensor):  # the mean over no label is NaN, even when multiplied by 0
            batch = {**batch, "labels": labels * (count > 0)}
        return self.mean_loss(batch, count).float() * count, divisor

    def _head_loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        if IS_TRACING.get():  # one term for each position
            return hidden.sum()
        weight, bias, added = self._head.weight, self._head.bias, self._added_bias()
        if not self.stream or id(weight) not in self.stream.data:
            return HeadLoss(self._head, added, self._smoothing)(hidden, targets)
        if added is not None:
            bias = added if bias is None else bias + added
        return streamed_loss(hidden, weight, bias, targets, self._smoothing, self.stream)

    def _hidden(self, batch: Any) -> Tensor:
        """Run the model as far as its output head, and return the head's input."""
        found = []

        def stop(hidden: Tensor) -> Tensor:
            found.append(hidden)
            raise _AtTheHead

        with suppress(_AtTheHead), replaced(self._head, "forward", stop):
            self._model(**batch)
        return found.pop()

    def _added_bias(self) -> Tensor | None:
        """Return the constant that BART and its relatives add to the head's logits, if any."""
        bias = getattr(self._model, "final_logits_bias", None)
        return bias.view(-1) if isinstance(bias, Tensor) and not bias.requires_grad else None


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
    return count_labels(_targets(labels, shifted) if labels.dim() == 2 else labels)


def without_cache(model: nn.Module) -> AbstractContextManager[object]:
    """Turn off the key-value cache, which training does not use and recomputation would extend."""
    return _set_to(model, "use_cache", False)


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
    owners = {id(o): o for m in model.modules() for o in (m, vars(m).get("config"))}
    stack = ExitStack()
    for owner in owners.values():
        now = getattr(owner, "__dict__", {}).get(name)
        if type(now) is type(value) and now:
            stack.enter_context(replaced(owner, name, value))
    return stack


def _labels(batch: Any) -> Tensor:
    if not isinstance(batch, Mapping) or not isinstance(labels := batch.get("labels"), Tensor):
        raise InputError(
            'With no loss=, a batch is a dict of the model\'s inputs with a tensor of "labels". '
            "Add them, or pass loss= to TrainStep."
        )
    return labels


def _is_tokens(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.dim() == 2 and not value.is_floating_point()


def _targets(labels: Tensor, shifted: bool) -> Tensor:
    return F.pad(labels[:, 1:], (0, 1), value=IGNORE_INDEX) if shifted else labels
