"""What a causal language model is like, found by running it on a few tokens."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from scrimp.backends.causal._packing import enable_packing, model_inputs
from scrimp.memory._allocator import tune_allocator
from scrimp.train_step import HeadForm, Offloader, Stream, StreamedCalls, in_eval_mode
from scrimp.utils._patching import replaced
from scrimp.utils._pytree import tensors_in

_FLOAT_BYTES = 4
_BETWEEN_PRODUCTS = 1.25  # a layer also saves its activation's and its norms' results
_ACTIVE_EXPERTS = 4  # of a stack of experts, for a token; an estimate that only affects speed
_TRIAL_LENGTHS = 2, 4


@dataclass(frozen=True)
class Traits:
    """They follow from a model's structure, so a skeleton has the same.

    Attributes:
        head: How the logits follow from a linear layer's output, or None if they do not.
        cache_bytes: What generating keeps for a row of any length.
        cache_token_bytes: What it adds for each token.
        token_bytes: About what a pass saves for backward, for each token.
    """

    head: HeadForm | None
    cache_bytes: int
    cache_token_bytes: int
    token_bytes: int
    layers: int


def traits_of(offloader: Offloader) -> Traits:
    """Run the model on zeros in place of its large weights, so that none is read."""
    model: Any = offloader.module
    with _running(offloader, measures=True):
        trials = [_trial(model, length, offloader.store.device.torch) for length in _TRIAL_LENGTHS]
    (head, short_cache), (_, long_cache) = trials
    growth = (long_cache - short_cache) // (_TRIAL_LENGTHS[1] - _TRIAL_LENGTHS[0])
    layers = getattr(model.config.get_text_config(), "num_hidden_layers", 1)
    return Traits(head, short_cache, growth, _token_bytes(model), max(1, layers))


def longest_packed(offloader: Offloader) -> int:
    """Turn packing on if the real weights show that it is exact. Return as `enable_packing`."""
    return enable_packing(offloader.module, partial(_logits, offloader))


def _logits(offloader: Offloader, row: dict[str, Any]) -> Tensor:
    where = offloader.store.device.torch
    row = {name: each.to(where) if isinstance(each, Tensor) else each for name, each in row.items()}
    with _running(offloader, measures=False), model_inputs(row) as inputs:
        logits: Tensor = offloader.module(**inputs, use_cache=False).logits
    return logits


@contextmanager
def _running(offloader: Offloader, *, measures: bool) -> Iterator[None]:
    tune_allocator(torch.get_num_threads())
    offloader.begin()
    with torch.no_grad(), in_eval_mode(offloader.module):
        stream = Stream(offloader, measures=measures)  # which notes the mode
        with StreamedCalls(stream):
            yield
        stream.finish()
    offloader.store.device.release_cached()


def _trial(model: Any, length: int, where: torch.device) -> tuple[HeadForm | None, int]:
    """Return the form of the head, and the bytes of the cache."""
    ids = torch.ones(1, length, dtype=torch.long, device=where)
    head = model.get_output_embeddings()
    if type(head) is not nn.Linear:
        return None, _cache_bytes(model(input_ids=ids, use_cache=True))
    given = HeadForm.trial((1, length, head.out_features), where)
    with replaced(head, "forward", lambda _: given.clone()):
        output = model(input_ids=ids, use_cache=True)
    return HeadForm.fitted(given, output.logits), _cache_bytes(output)


def _cache_bytes(output: Any) -> int:
    caches = [value for name, value in output.items() if name != "logits"]
    holders = [*caches, *(layer for cache in caches for layer in getattr(cache, "layers", ()))]
    contents = [getattr(holder, "__dict__", holder) for holder in holders]
    return sum(tensor.nbytes for tensor in tensors_in(contents))


def _token_bytes(model: Any) -> int:
    """Each product's input is saved for backward, and its output is the next operation's."""
    tables = model.get_input_embeddings(), model.get_output_embeddings()
    left_out = {weight for table in tables if table for weight in table.parameters()}
    floats = 0
    for name, weight in model.get_decoder().named_parameters():
        if weight.dim() > 1 and weight not in left_out and "embed" not in name:
            uses = min(len(weight), _ACTIVE_EXPERTS) if weight.dim() > 2 else 1
            floats += uses * sum(weight.shape[-2:])
    return max(1, int(_BETWEEN_PRODUCTS * _FLOAT_BYTES * floats))
