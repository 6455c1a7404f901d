"""The places where TRL's trainers would take memory of their own, or act in a trial pass.

All uses of TRL's private names are here.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from trl.trainer import utils

from scrimp.errors import InputError
from scrimp.train_step import IGNORE_INDEX, Folder, HeadForm, Stream, from_pretrained, token_scores
from scrimp.utils._patching import replaced
from scrimp.utils._pytree import map_tensors

Metrics = dict[str, dict[str, list[Any]]]  # by the mode, and then by the name

_KERNEL = "_ChunkedLogProbFunction"
# The kernel's settings that these two trainers leave alone, with their values.
_USUAL = {"temperature": 1.0, "support_ids": None, "score_ids": None, "vocab_size": None}


@contextmanager
def loading_into(offload: Folder, trainer_module: ModuleType) -> Iterator[None]:
    """Keep out of memory the models that a trainer loads by their names."""
    create = partial(utils.create_model_from_path, device_map=None)

    def load(name: str, **options: Any) -> Any:
        options.pop("device_map", None)
        return from_pretrained(
            SimpleNamespace(from_pretrained=create), name, offload=offload, **options
        )

    with replaced(trainer_module, "create_model_from_path", load):
        yield


@contextmanager
def scoring_by_slices(model: Any, stream: Stream | None) -> Iterator[list[Any]]:
    """Have a model score its tokens with no logits. Yield a list of the outputs that it so gives.

    TRL's own kernel takes up to 134 million logits at once, and scores the prompts' tokens too.
    """
    inner = _with_the_head(model)
    forward = inner.forward
    outputs = []

    def scored(*args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("fused_lm_head"):
            return forward(*args, **kwargs)
        labels = kwargs.get("shift_labels")
        labels = kwargs["labels"][:, 1:] if labels is None else labels
        with ExitStack() as stack:
            if hasattr(utils, _KERNEL):
                apply = partial(_scores, getattr(utils, _KERNEL), labels.flatten(), stream)
                stack.enter_context(replaced(utils, _KERNEL, SimpleNamespace(apply=apply)))
            output = forward(*args, **kwargs)
        outputs.append(map_tensors(output, Tensor.detach))
        return output

    with replaced(inner, "forward", scored):
        yield outputs


@contextmanager
def repeating(model: Any, outputs: list[Any]) -> Iterator[None]:
    """Have a model give these outputs again, in turn, without running."""
    remaining = iter(outputs)
    with (
        torch.no_grad(),
        replaced(_with_the_head(model), "forward", lambda *_, **__: next(remaining)),
    ):
        yield


@contextmanager
def muted(trainer: Any) -> Iterator[Metrics]:
    """Keep a trainer from logging, and from waiting for other ranks. Yield what it would log."""
    metrics: Metrics = {mode: defaultdict(list) for mode in trainer._metrics}
    with (
        replaced(trainer, "_metrics", metrics),
        replaced(trainer, "_total_train_tokens", trainer._total_train_tokens),
        replaced(trainer.accelerator, "gather", _alone),
        replaced(trainer.accelerator, "gather_for_metrics", _alone),
    ):
        yield metrics


@contextmanager
def logging_the_rest(trainer: Any, metrics: Metrics) -> Iterator[None]:
    """Log those of a muted call's `metrics` that the block does not, which are a subclass's own."""
    logged: Metrics = trainer._metrics
    before = {
        mode: {name: list(values) for name, values in logged[mode].items()} for mode in logged
    }
    yield
    for mode, found in metrics.items():
        for name, values in found.items():
            is_a_total = name == "num_tokens"  # which is set, and may stay the same
            if not is_a_total and logged[mode][name] == before[mode].get(name, []):
                logged[mode][name] += values


def _with_the_head(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "peft_config") else model


def _alone(value: Any, *_: Any, **__: Any) -> Any:
    return value


def _scores(kernel: Any, labels: Tensor, stream: Stream | None, *args: Any) -> tuple[Any, ...]:
    """Stand in for TRL's kernel, or call it for what only it can do."""
    forward: Callable[..., Any] = kernel.forward
    given = inspect.signature(forward).bind(None, *args).arguments
    if any(given.get(name, usual) != usual for name, usual in _USUAL.items()):
        return kernel.apply(*args)  # type: ignore[no-any-return]
    targets = given["targets"]
    if len(targets) == len(labels):  # on a GPU, TRL has left the ignored ones out
        targets = targets.masked_fill(labels == IGNORE_INDEX, IGNORE_INDEX)
    form = HeadForm(given["logit_scale"], given["final_logit_softcapping"])
    found = token_scores(given["hidden"], given["weight"], given["bias"], targets, form, stream)
    entropy = _NoGradient.apply(found.entropy, found.log_probability)  # type: ignore[no-untyped-call]
    return (
        found.log_probability,
        entropy,
        found.log_collision,
        found.mean_logit,
        found.is_best,
        None,
    )


class _NoGradient(torch.autograd.Function):
    """TRL's entropy has a gradient. A loss that wants it must not silently go without."""

    @staticmethod
    def forward(ctx: Any, entropy: Tensor, source: Tensor) -> Tensor:
        return entropy.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:
        raise InputError(
            "scrimp's TRL trainers give no gradient for outputs.entropy. Detach it, or compute it "
            "from the logits."
        )
