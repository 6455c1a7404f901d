"""The loss of a causal language model's answers, on the rows that `row_of` makes."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from scrimp.backends.causal._packing import in_packs, model_inputs, row_of
from scrimp.data._labelled import Labelled
from scrimp.train_step import IGNORE_INDEX, HeadForm, HuggingFaceLoss, Result, RowBatch, Stream

SMALLEST_PACK = 128  # tokens; a longer example can go alone, in chunks of positions
_SCORED_AT_ONCE = 32  # positions, whose logits are all that `TokenScores` holds
_SHORTEST = 16
_LENGTH_STEP = 2**0.5


class Rows:
    """Makes rows from sequences. Their costs are measured at a few lengths only.

    Attributes:
        size: The most tokens in a pack.
    """

    def __init__(self, size: int, longest: int, longest_packed: int) -> None:
        self.size = size
        self._longest = longest  # of any sequence
        self._longest_packed = min(longest_packed, longest)

    def halve(self, longest: int | None = None) -> bool:
        """Make packs smaller, and return if they are. `longest` is of the sequences in hand."""
        least = min(SMALLEST_PACK, longest or self._longest)
        if self.size <= least:
            return False
        self.size = max(least, self.size // 2)
        return True

    def of(self, sequences: Sequence[Labelled]) -> Iterator[tuple[list[int], dict[str, Any]]]:
        """Yield each row, with the indices of the sequences in it."""
        lengths = [len(each.ids) for each in sequences]
        longest = min(self._longest_packed, self.size)
        for pack in in_packs(lengths, self.size, longest):
            is_packed = lengths[pack[0]] <= longest
            yield pack, row_of([sequences[index] for index in pack], is_packed=is_packed)

    def padded(self, sequences: Sequence[Labelled]) -> dict[str, Tensor]:
        """Return a row for each sequence. No token sees the padding, which comes after it."""
        width = max(len(each.ids) for each in sequences) - 1
        ids = np.zeros((len(sequences), width), np.int64)
        labels = np.full_like(ids, IGNORE_INDEX)
        for row, each in enumerate(sequences):
            length = len(each.ids) - 1
            ids[row, :length] = each.ids[:-1]
            labels[row, :length] = np.where(each.trained, each.ids, IGNORE_INDEX)[1:]
        return {"input_ids": torch.from_numpy(ids), "labels": torch.from_numpy(labels)}

    def costliest(self, row: dict[str, Any]) -> dict[str, Any]:
        count, length = row["input_ids"].shape
        borders = row.get("borders")
        if borders is not None and borders.is_packed:
            each = min(self._longest_packed, self.size)
            whole, rest = divmod(self.size, each - 1)
            lengths = [each] * whole + [rest + 1]
            return row_of([all_trained(n) for n in lengths if n > 1], is_packed=True)
        rounded = _SHORTEST
        while rounded <= length:
            rounded = math.ceil(rounded * _LENGTH_STEP)
        longest = all_trained(max(length + 1, min(rounded, self._longest)))
        if borders is None:
            return self.padded([longest] * count)
        return row_of([longest], is_packed=False)


def all_trained(length: int) -> Labelled:
    return Labelled.of([1] * length, [True] * length)


class AnswerLoss(HuggingFaceLoss):
    """The summed cross-entropy of the trained tokens. A known `head` sees only their positions."""

    def __init__(self, model: Any, rows: Rows, smoothing: float, head: HeadForm | None) -> None:
        super().__init__(model, smoothing=smoothing)
        self.chunked = head is not None
        self._form = head or HeadForm()
        self._rows = rows

    def prepare(self, on_two_rows: object) -> None:
        """The form of the head was found when the model was made."""

    def costliest(self, batch: RowBatch) -> RowBatch:
        return RowBatch(self._rows.costliest(batch.batch))

    def __call__(self, model: Any, rows: Any, stream: Stream | None) -> tuple[Any, ...]:
        labels = rows["labels"]
        with model_inputs(rows) as inputs:
            if self.chunked:
                return self.cross_entropy(inputs, labels, stream), len(labels)
            logits = model(**inputs).logits
        loss = F.cross_entropy(
            logits.flatten(0, 1).float(),
            labels.flatten(),
            reduction="sum",
            label_smoothing=self._smoothing,
        )
        return loss, len(labels)


class TokenScores(AnswerLoss):
    """Gives the log-probability of each trained token of one row, as its output."""

    def __call__(self, model: Any, rows: Any, stream: Stream | None) -> Result:
        labels = rows["labels"][0]
        scored = torch.tensor(rows["borders"].scored, device=labels.device)
        with model_inputs(rows) as inputs:
            found = self._hidden(inputs) if self.chunked else model(**inputs).logits
        parts = []
        for positions in torch.split(scored, _SCORED_AT_ONCE):
            logits = found[0].index_select(0, positions)
            if self.chunked:
                logits = self._form.applied_to(self._head(logits))
            targets = labels.index_select(0, positions)
            parts.append(-F.cross_entropy(logits.float(), targets, reduction="none"))
        scores = torch.cat(parts)
        return Result(-scores.sum(), 1, scores[None])
