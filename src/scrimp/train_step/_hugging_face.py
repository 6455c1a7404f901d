"""The loss of a Hugging Face model, computed in chunks of logits where that gives the same loss.

Nothing here imports transformers: a model is recognised by its behaviour.
"""

import math
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Any, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from scrimp.errors import InputError
from scrimp.train_step._head_loss import IGNORE_INDEX, HeadLoss, count_labels
from scrimp.train_step._restoring import replaced
from scrimp.train_step._rows import RowBatch
from scrimp.train_step.interception._in_place import takes_gradient_in_place

_CHECKED_TOKENS = 8


class _AtTheHead(BaseException):
    """A signal to stop at the output head. Not an `Exception`, so that no model catches it."""


class HuggingFaceLoss:
    """The default `loss=`, for a model that takes `labels` and returns their mean loss."""

    def __init__(self, model: Any) -> None:
        if not hasattr(model, "config") or not hasattr(model, "get_output_embeddings"):
            raise InputError(
                f"{type(model).__name__} is not a Hugging Face model, so TrainStep needs loss=: a "
                "function of (model, batch) that returns the summed loss and its count."
            )
        self._model = model
        self._head: Any = model.get_output_embeddings()
        # A causal language model predicts each label from the tokens before it.
        generates = getattr(model, "can_generate", bool)()
        self._shifted = generates and not getattr(model.config, "is_encoder_decoder", False)
        self.chunked = False
        self.adds_up: bool | None = None  # whether the loss is additive over rows, once checked

    def check(self, rows: Any) -> None:
        """Set `chunked` and `adds_up` by running the model on a few tokens of one or two rows."""
        short = {**rows, "labels": _labels(rows).clamp(min=0)}
        if any(_is_tokens(value) for name, value in short.items() if "input_ids" in name):
            short |= {n: v[:, :_CHECKED_TOKENS].clone() for n, v in short.items() if _is_tokens(v)}
        batch = RowBatch(short)
        with torch.autocast(_labels(short).device.type, enabled=False):
            self.chunked = self._is_plain_cross_entropy(batch.rows(slice(0, 1)))
            if self.chunked or batch.count > 1:
                self.adds_up = self.chunked or self._adds_up(batch)

    def _adds_up(self, batch: RowBatch) -> bool:
        """Return whether the summed loss is additive over two rows with different label counts."""
        both, modes = dict(batch.rows(slice(0, 2))), {m: m.training for m in self._model.modules()}
        if _is_tokens(labels := both["labels"]):
            both["labels"] = labels.clone()
            both["labels"][1, 2:] = IGNORE_INDEX
        batch = RowBatch(both)
        try:
            with torch.no_grad():
                self._model.eval()
                spans = slice(0, 2), slice(0, 1), slice(1, 2)
                whole, *parts = (float(self(None, batch.rows(span))[0]) for span in spans)
        except (RuntimeError, ValueError, IndexError):
            return False
        finally:
            for module, training in modes.items():
                module.training = training
        floats = (weight for weight in self._model.parameters() if weight.is_floating_point())
        coarsest = max(torch.finfo(weight.dtype).eps for weight in floats)
        return math.isclose(whole, sum(parts), rel_tol=max(1e-4, 3 * coarsest))

    def _is_plain_cross_entropy(self, row: Any) -> bool:
        """Return whether the model's loss is plain cross-entropy of its head's logits.

        The head is made to return large random logits, as a soft cap would not affect small ones.
        """
        labels, head = _labels(row), self._head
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
        ):
            own = self._model(**row).loss
            # If the loss has a gradient, some weight affects it other than through the head.
            for shifted in () if own.requires_grad else (self._shifted, not self._shifted):
                targets = _targets(labels, shifted).flatten()
                plain = F.cross_entropy(
                    (logits if added is None else logits + added).flatten(0, 1), targets
                )
                if found == [labels.shape] and math.isclose(own, plain, rel_tol=3e-6):
                    self._shifted = shifted
                    return True
        return False

    @staticmethod
    def costliest(batch: Any) -> Any:
        """Return the costliest batch of this shape: no ignored labels, and a mask to apply."""
        labels = _labels(batch).clamp(min=0)
        found: dict[str, Any] = {**batch, "labels": labels}
        if _is_tokens(mask := found.get("attention_mask")) and mask.shape[1] > 1:
            found["attention_mask"] = F.pad(torch.ones_like(mask[:, 1:]), (0, 1))
        return found

    def __call__(self, _: object, batch: Any) -> tuple[Tensor, int | Tensor]:
        labels = _labels(batch)
        if labels.is_floating_point():
            return self._model(**batch).loss * len(labels), len(labels)
        targets = _targets(labels, self._shifted) if labels.dim() == 2 else labels
        count = count_labels(targets)
        if isinstance(count, int) and not count:
            return torch.zeros(()), 0
        if self.chunked:
            return HeadLoss(self._head, self._added_bias(), 0.0)(
                self._hidden(batch), targets
            ), count
        if isinstance(count, Tensor):  # the mean over no label is NaN, even when multiplied by 0
            batch = {**batch, "labels": labels * (count > 0)}
        return self._model(**batch).loss.float() * count, count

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


def without_cache(model: nn.Module) -> AbstractContextManager[object]:
    """Turn off the key-value cache, which training does not use and recomputation would extend."""
    return _set_to(model, "use_cache", False)


def every_layer(model: nn.Module) -> AbstractContextManager[object]:
    """Turn off LayerDrop, so that a measured cost covers every layer."""
    return _set_to(model, "layerdrop", 0.0)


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
