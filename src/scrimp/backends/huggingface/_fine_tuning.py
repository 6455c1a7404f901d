"""The settings of a run that starts from a Hugging Face model. This does not import torch."""

import math
from typing import Any

from scrimp.backends.huggingface._hub_model import require_package
from scrimp.backends.huggingface._pretrained import Pretrained
from scrimp.backends.huggingface.tokenizing._coded import special_tokens
from scrimp.errors import InputError
from scrimp.runs._record import flag
from scrimp.settings._config import TrainConfig, given, given_or_usual, settings_in
from scrimp.settings._text_files import TextFiles
from scrimp.text._holdout import count_different
from scrimp.text._parallel import ParallelText

_SENTENCES = 32  # in a batch
_EPOCHS = 3
_USUAL_DROPOUT = 0.1  # transformers' default for every family
# The warm-up takes half an epoch, and validation comes after each one, within these numbers of
# updates.
_MOST_WARMUP = 500
_FEWEST_BETWEEN_VALIDATIONS = 20
_MOST_BETWEEN_VALIDATIONS = 500
# Without --valid, one pair in so many is held out, up to a number that is quick to translate.
_HOLDOUT_DIVISOR = 10
_MOST_HELD_OUT = 200
_ALLOWED = "para_directions", "lambda_xe_para"
_REFUSED = {
    *settings_in("Sharing", "Objectives"),
    "mono",
    "average",
    "optimizer",
    "prompt",
    "system",
    "template",
} - {*_ALLOWED}


def fine_tuning_settings(
    config: TrainConfig, model: Pretrained, files: TextFiles | None
) -> dict[str, Any]:
    """Return defaults that suit `model` and the amount of text, for the settings not given."""
    chosen = given(config)
    refused = [name for name in chosen if name in _REFUSED]
    if refused:
        raise InputError(
            f"{flag(refused[0])} is for scrimp's own models, and {model} is a Hugging Face model. "
            "Drop it."
        )
    if config.lora:
        require_package("peft", "--lora")
    texts: list[ParallelText] = []
    if files and config.train:
        texts = list(files.train.by_direction().values())
    per_epoch = _updates_per_epoch(texts, config.batch_sentences or _SENTENCES)
    family = model.family
    defaults: dict[str, Any] = {
        "lr": family.lora_learning_rate if config.lora else family.learning_rate,
        "warmup": min(_MOST_WARMUP, per_epoch // 2),
        "valid_every": max(_FEWEST_BETWEEN_VALIDATIONS, min(_MOST_BETWEEN_VALIDATIONS, per_epoch)),
        "dropout": float(model.config.get(family.dropout_key, _USUAL_DROPOUT)),
        "label_smoothing": 0.0,
        "max_len": _max_len(config, model),
    }
    if config.batch_tokens is None:
        defaults["batch_sentences"] = _SENTENCES
    if config.steps is None and config.minutes is None and config.patience is None:
        defaults["epochs"] = _EPOCHS
    if not config.valid:
        by_source = bool(files and files.separates_by_source)
        defaults["holdout"] = min((_holdout(text, by_source) for text in texts), default=0)
    return {name: value for name, value in defaults.items() if name not in chosen}


def _updates_per_epoch(texts: list[ParallelText], batch_sentences: int) -> int:
    # With the usual batch, more pairs than these would change no default.
    enough = 2 * _MOST_WARMUP * _SENTENCES
    pairs = max((count_different(text, enough, by_source=False) for text in texts), default=0)
    return max(1, math.ceil(pairs / batch_sentences))


def _holdout(text: ParallelText, by_source: bool) -> int:
    """Return a tenth of the text, but at least one if that leaves any to train on."""
    count = count_different(text, _HOLDOUT_DIVISOR * _MOST_HELD_OUT, by_source=by_source)
    if count <= 1:
        return 0
    return max(1, count // _HOLDOUT_DIVISOR)


def _max_len(config: TrainConfig, model: Pretrained) -> int:
    asked: int = given_or_usual(config, "max_len")
    if model.positions is None:
        return asked
    most = model.positions - special_tokens(config.prefix)
    if most < 1:
        raise InputError(f"--prefix is too long for the {model.positions} positions of {model}.")
    if config.max_len is not None and asked > most:
        raise InputError(
            f"--max-len {config.max_len} is too long for the {model.positions} positions of "
            f"{model}. Give {most} at most."
        )
    return min(asked, most)
