"""`scrimp score` on conversations: the loss of their answers."""

import logging
import math
from collections.abc import Iterable, Iterator
from pathlib import Path

from scrimp.backends.causal._encoding import TooLong
from scrimp.backends.causal._language_model import LanguageModel
from scrimp.data._labelled import Labelled
from scrimp.errors import InputError
from scrimp.memory._sizes import Size
from scrimp.settings._saved import Wishes
from scrimp.tasks.chat._generator import open_language_model
from scrimp.text._reading import windows
from scrimp.text.conversations._example import Example

_log = logging.getLogger("scrimp")
_AT_ONCE = 2**14  # tokens
_LARGEST_EXPONENT = 700  # that a float can take


def score_examples(
    name: Path,
    examples: Iterable[Example],
    memory: Size | None,
    device: str,
    threads: int | None,
    template: bool | None,
) -> dict[str, float]:
    """Return the mean loss over the answers' tokens, its perplexity, and the number of tokens."""
    model = open_language_model(name, memory, device, threads, Wishes(template=template))
    loss = 0.0
    tokens = 0
    for window in windows(_sequences(model, examples), lambda each: len(each.ids), _AT_ONCE):
        with model.working(threads):
            loss += model.loss(window)
        tokens += sum(sequence.answer_tokens for sequence in window)
    if not tokens:
        raise InputError("No example of --test has an answer to score. Check the files.")
    mean = loss / tokens
    return {"loss": mean, "perplexity": math.exp(min(mean, _LARGEST_EXPONENT)), "tokens": tokens}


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
