"""Putting several examples in one row, so that no position is padding.

Each attends only to itself. Whether a model allows that is tried on the model, not looked up.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from scrimp.backends.huggingface._model import loading
from scrimp.data._labelled import Labelled
from scrimp.settings._config import LONGEST
from scrimp.train_step import IGNORE_INDEX

_ATTENTION = "scrimp_packed"
# Past one of these lengths, a model masks more than the future, or changes its positions.
_WINDOW_KEYS = "sliding_window", "attention_chunk_size", "original_max_position_embeddings"
_NEEDS_NO_MASK = ContextVar("scrimp_needs_no_mask", default=False)
_TRIAL_TOKENS = 5
_ROUNDING = 1e-4  # of the largest value; an example that sees its neighbour differs by far more


@dataclass(frozen=True)
class Borders:
    """The lengths of the examples in a row, and the positions that predict a trained token.

    They stay in Python, so that no size depends on a tensor's values. `is_packed` is False for one
    example that the model's own masks must handle.
    """

    lengths: tuple[int, ...]
    scored: tuple[int, ...]
    is_packed: bool


def row_of(sequences: Sequence[Labelled], *, is_packed: bool) -> dict[str, Any]:
    """Return a batch of one row. The last token of a sequence predicts nothing, and is left out."""
    labels = np.concatenate([np.where(s.trained, s.ids, IGNORE_INDEX)[1:] for s in sequences])
    arrays = {
        "input_ids": np.concatenate([each.ids[:-1] for each in sequences]),
        "labels": labels,
    }
    lengths = tuple(len(each.ids) - 1 for each in sequences)
    if is_packed:
        arrays["position_ids"] = np.concatenate([np.arange(length) for length in lengths])
    scored = tuple(np.flatnonzero(labels != IGNORE_INDEX).tolist())
    row = {name: torch.from_numpy(array.astype(np.int64))[None] for name, array in arrays.items()}
    return row | {"borders": Borders(lengths, scored, is_packed)}


def in_packs(lengths: Sequence[int], size: int, longest: int) -> list[list[int]]:
    """Group indices into few packs of up to `size` tokens. One over `longest` stays alone."""
    packs: list[list[int]] = []
    rooms: list[int] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        length = lengths[index]
        place = next((place for place, room in enumerate(rooms) if length <= room), None)
        if place is None:
            packs.append([index])
            rooms.append(size - length if length <= longest else 0)
        else:
            packs[place].append(index)
            rooms[place] -= length
    return packs


@contextmanager
def model_inputs(row: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the arguments for a model's call on a row, which must be made inside the block."""
    inputs = {name: value for name, value in row.items() if name not in ("labels", "borders")}
    borders = row.get("borders")
    is_packed = borders is not None and borders.is_packed
    if borders is not None and is_packed:
        # Without a mask, transformers would read the positions' values to look for borders.
        inputs["attention_mask"] = torch.ones_like(row["input_ids"])
        inputs["scrimp_borders"] = borders
    token = _NEEDS_NO_MASK.set(is_packed)
    try:
        yield inputs
    finally:
        _NEEDS_NO_MASK.reset(token)


def enable_packing(model: Any, logits_of: Callable[[dict[str, Any]], Tensor]) -> int:
    """Return the most tokens of an example that may share a row, which is 0 if none may.

    `logits_of` runs the model on a `row_of`.
    """
    if getattr(model.config, "_attn_implementation", None) != "sdpa":
        return 0
    first, second = (_trial_sequence(start) for start in (1, 1 + _TRIAL_TOKENS))
    alone = logits_of(row_of([second], is_packed=False))
    try:
        with loading(type(model).__name__):
            use_packed_attention(model)
            packed = logits_of(row_of([first, second], is_packed=True))[:, -alone.shape[1] :]
    except Exception:  # a model can refuse the unknown argument in any way
        packed = torch.full_like(alone, torch.inf)
    if not (packed - alone).abs().max() <= _ROUNDING * alone.abs().max():
        model.set_attn_implementation("sdpa")
        return 0
    config = model.config.get_text_config()
    settings = vars(config) | (getattr(config, "rope_parameters", None) or {})
    windows = (settings.get(key) for key in _WINDOW_KEYS)
    return min((size for size in windows if type(size) is int and size > 0), default=LONGEST)


def use_packed_attention(model: Any) -> None:
    """On any other input than a packed row, it is the same as transformers' own."""
    transformers.AttentionInterface.register(_ATTENTION, _attention)
    transformers.AttentionMaskInterface.register(_ATTENTION, _mask)
    model.set_attn_implementation(_ATTENTION)


def _trial_sequence(start: int) -> Labelled:
    return Labelled.of(range(start, start + _TRIAL_TOKENS), [True] * _TRIAL_TOKENS)


def _mask(*args: Any, **kwargs: Any) -> Tensor | None:
    if _NEEDS_NO_MASK.get():
        return None
    return sdpa_mask(*args, **kwargs)


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scrimp_borders: Borders | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """transformers' own attention, for each example in turn."""
    if scrimp_borders is None or len(scrimp_borders.lengths) == 1:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)
    parts = (each.split_with_sizes(scrimp_borders.lengths, dim=2) for each in (query, key, value))
    outputs = [
        sdpa_attention_forward(module, queries, keys, values, None, **kwargs)[0]
        for queries, keys, values in zip(*parts, strict=True)
    ]
    return torch.cat(outputs, dim=1), None
