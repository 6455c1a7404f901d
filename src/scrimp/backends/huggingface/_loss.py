"""Sentence pairs as a pretrained model's inputs, and their loss."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from scrimp.backends.huggingface._decoding import attention_mask, padded
from scrimp.data._corpus import Batch
from scrimp.text._tokenizer import Ids
from scrimp.train_step._head_loss import IGNORE_INDEX
from scrimp.train_step._hugging_face import HuggingFaceLoss
from scrimp.train_step._passes import Result

Rows = dict[str, Any]
_SHORTEST = 8


def rows_of(batch: Batch, tag: list[int], start: int, pad: int, factor: float = 1.0) -> Rows:
    """Return a batch as tensors. Its loss will be multiplied by `factor`."""

    def after(first: list[int], sentences: list[Ids]) -> list[Ids]:
        return [np.concatenate([np.array(first, np.int32), ids]) for ids in sentences]

    sources = after(tag, batch.sources)
    arrays = {
        "input_ids": padded(sources, pad),
        "attention_mask": attention_mask(sources),
        "decoder_input_ids": padded(after([start], [ids[:-1] for ids in batch.targets]), pad),
        "labels": padded(batch.targets, IGNORE_INDEX),
    }
    return {name: torch.from_numpy(array) for name, array in arrays.items()} | {"factor": factor}


def longest_rows(source: int, target: int, pad: int) -> Rows:
    """Return two rows of these lengths."""
    sides = ([np.full(length, pad == 0, np.int32)] * 2 for length in (source, target))
    return rows_of(Batch(np.arange(2), *sides), [], 0, pad)


class PairLoss(HuggingFaceLoss):
    """The cross-entropy of `rows_of`, which counts rows and gives the plain sum as its output.

    Every supported family's loss is plain cross-entropy, so it is always chunked.
    """

    def __init__(self, model: Any, smoothing: float) -> None:
        super().__init__(model, smoothing=smoothing)
        self._is_plain = self.chunked = True
        self._positions = getattr(model.config, "max_position_embeddings", 2**30)
        self._token = int(model.config.pad_token_id == 0)

    def costliest(self, batch: Rows) -> Rows:
        """Round the lengths up, so that few shapes are measured and no plan depends on another."""

        def lengthened(tensor: Tensor) -> Tensor:
            length = _SHORTEST
            while length < tensor.shape[1]:
                length = math.ceil(length * 2**0.5)
            return F.pad(
                tensor, (0, min(length, self._positions) - tensor.shape[1]), value=self._token
            )

        rows = {name: lengthened(v) if torch.is_tensor(v) else v for name, v in batch.items()}
        return super().costliest(rows)  # type: ignore[no-any-return]

    def __call__(self, _: object, batch: Rows) -> Result:  # type: ignore[override]
        inputs = dict(batch)
        labels, factor = inputs.pop("labels"), inputs.pop("factor")
        loss = self._head_loss(self._hidden(inputs), labels)
        return Result(loss * factor, len(labels), loss.detach())
