"""`scrimp score` on conversations: the loss of their answers."""

import logging
import math
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import cycle
from typing import Any

import numpy as np

from scrimp.backends.causal._encoding import TooLong
from scrimp.backends.causal._language_model import LanguageModel
from scrimp.data._labelled import Labelled
from scrimp.errors import InputError
from scrimp.text._reading import windows
from scrimp.text._significance import MOST_ROWS
from scrimp.text.conversations._example import Example

_log = logging.getLogger("scrimp")
_AT_ONCE = 2**14  # tokens
_LARGEST_EXPONENT = 700  # that a float can take


@dataclass
class Losses:
    """The summed loss of some answers, and their tokens.

    Attributes:
        tallies: The same two figures for each sequence, or each group of them, if they were kept.
        checksum: Of the answers' ids.
    """

    loss: float = 0.0
    tokens: int = 0
    tallies: list[list[float]] = field(default_factory=list)
    checksum: int = 0

    def figures(self) -> dict[str, Any]:
        mean = self.loss / self.tokens
        perplexity = math.exp(min(mean, _LARGEST_EXPONENT))
        return {"loss": mean, "perplexity": perplexity, "tokens": self.tokens}

    def require_comparable(self, other: "Losses") -> None:
        if (self.checksum, len(self.tallies)) != (other.checksum, len(other.tallies)):
            raise InputError(
                "The two models cut the answers into different tokens, so their losses cannot be "
                "compared. Give --against a model with the same tokenizer, template and length."
            )


def score_examples(
    model: LanguageModel, examples: Iterable[Example], threads: int | None
) -> Losses:
    """Return the loss of the examples' answers."""
    found = Losses()
    for window in _windows(model, examples):
        with model.working(threads):
            found.loss += model.loss(window)
        found.tokens += sum(sequence.answer_tokens for sequence in window)
    return found


def tally_examples(
    model: LanguageModel, examples: Iterable[Example], threads: int | None
) -> Losses:
    """Return the same, with what a comparison needs."""
    found = Losses()
    rows = cycle(range(MOST_ROWS))
    for window in _windows(model, examples):
        with model.working(threads):
            scores = model.token_scores(window)
        for sequence, own, row in zip(window, scores, rows, strict=False):
            if row == len(found.tallies):
                found.tallies.append([0.0, 0])
            found.tallies[row][0] -= float(own.sum(dtype=np.float64))
            found.tallies[row][1] += len(own)
            answer = np.asarray(sequence.ids)[np.asarray(sequence.trained)]
            found.checksum = zlib.crc32(answer.tobytes(), found.checksum)
    found.loss = sum(loss for loss, _ in found.tallies)
    found.tokens = sum(int(tokens) for _, tokens in found.tallies)
    return found


def _windows(model: LanguageModel, examples: Iterable[Example]) -> Iterator[list[Labelled]]:
    has_answers = False
    for window in windows(_sequences(model, examples), lambda each: len(each.ids), _AT_ONCE):
        has_answers |= any(sequence.answer_tokens for sequence in window)
        yield window
    if not has_answers:
        raise InputError("No example of --test has an answer to score. Check the files.")


def _sequences(model: LanguageModel, examples: Iterable[Example]) -> Iterator[Labelled]:
    too_long = 0
    for example in examples:
        try:
            yield from model.form.encode(example, model.positions)
        except TooLong:
            too_long += 1
    if too_long:
        _log.warning(
            f"{too_long:,} examples are left out, as they have more than the {model.positions:,} "
            "tokens that the model takes."
        )
