"""Sentence pairs as a pretrained model's inputs, and their loss."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from scrimp.backends.huggingface._decoding import attention_mask, padded
from scrimp.backends.huggingface._learner import Rows
from scrimp.data._corpus import Batch
from scrimp.text._tokenizer import Ids
from scrimp.train_step import IGNORE_INDEX, HuggingFaceLoss, RowBatch, Stream

_SHORTEST = 8  # tokens; shorter rows are measured at this length
_LENGTH_STEP = 2**0.5  # between two measured lengths, so that attention's cost at most doubles
_NO_LIMIT = 2**30  # positions, for a model that has no table of them


def rows_of(batch: Batch, tag: list[int], start: int, pad: int) -> Rows:
    """Return a batch as tensors. `tag` begins each source, and `start` each decoder's input."""

    def after(first: list[int], sentences: list[Ids]) -> list[Ids]:
        return [np.concatenate([np.array(first, np.int32), ids]) for ids in sentences]

    sources = after(tag, batch.sources)
    arrays = {
        "input_ids": padded(sources, pad),
        "attention_mask": attention_mask(sources),
        "decoder_input_ids": padded(after([start], [ids[:-1] for ids in batch.targets]), pad),
        "labels": padded(batch.targets, IGNORE_INDEX),
    }
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def longest_rows(source: int, target: int, pad: int) -> Rows:
    """Return two rows of these lengths."""
    token = _any_token_but(pad)
    sources = [np.full(source, token, np.int32)] * 2
    targets = [np.full(target, token, np.int32)] * 2
    return rows_of(Batch(np.arange(2), sources, targets), [], 0, pad)


class RunLoss(HuggingFaceLoss):
    """The loss of any model in a run, whose `Rows` have a token in each position.

    Batches are measured at a few rounded lengths, so that no plan depends on an earlier batch.
    """

    def __init__(self, model: Any, smoothing: float) -> None:
        super().__init__(model, smoothing=smoothing)
        self._positions = getattr(model.config, "max_position_embeddings", _NO_LIMIT)
        self._token = _any_token_but(model.config.pad_token_id)

    def costliest(self, batch: RowBatch) -> RowBatch:
        return super().costliest(batch.map(self._lengthened))

    def _lengthened(self, tokens: Tensor) -> Tensor:
        length = _SHORTEST
        while length < tokens.shape[1]:
            length = math.ceil(length * _LENGTH_STEP)
        length = min(length, self._positions)
        return F.pad(tokens, (0, length - tokens.shape[1]), value=self._token)


class PairLoss(RunLoss):
    """The summed cross-entropy of `rows_of`, with the number of rows as its count."""

    def __init__(self, model: Any, smoothing: float) -> None:
        super().__init__(model, smoothing)
        self.chunked = True

    def prepare(self, on_two_rows: object) -> None:
        """Every supported family's loss is plain cross-entropy, so it is always chunked."""

    def __call__(self, model: Any, rows: Rows, stream: Stream | None) -> tuple[Tensor, int]:
        inputs = dict(rows)
        labels = inputs.pop("labels")
        return self.cross_entropy(inputs, labels, stream), len(labels)


def _any_token_but(pad: int | None) -> int:
    return 1 if pad == 0 else 0
