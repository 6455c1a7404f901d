"""The settings of a run that starts from a Hugging Face model. This does not import torch."""

import math
from typing import Any

from scrimp.backends.huggingface._pretrained import Pretrained, require_package
from scrimp.errors import InputError
from scrimp.runs._record import flag
from scrimp.settings._config import TrainConfig, given, given_or_usual, settings_in
from scrimp.settings._text_files import TextFiles
from scrimp.text._holdout import count_different
from scrimp.text._parallel import ParallelText

_SENTENCES, _EPOCHS = 32, 3
_MOST_HELD_OUT, _MOST_WARMUP, _MOST_BETWEEN_VALIDATIONS = 200, 500, 500
# By (is T5, has LoRA). T5's weights are about ten times the size of the others'.
_RATES = {(True, False): 7e-4, (True, True): 2e-3, (False, False): 7e-5, (False, True): 7e-4}
_ALLOWED = "para_directions", "lambda_xe_para"
_REFUSED = {*settings_in("Sharing", "Objectives"), "mono", "average", "optimizer"} - {*_ALLOWED}


def fine_tuning_settings(
    config: TrainConfig, model: Pretrained, files: TextFiles | None
) -> dict[str, Any]:
    """Return defaults that suit `model` and the amount of text, for the settings not given."""
    chosen = given(config)
    if refused := [name for name in chosen if name in _REFUSED]:
        raise InputError(
            f"{flag(refused[0])} is for scrimp's own models, and {model} is a Hugging Face model. "
            "Drop it."
        )
    if config.lora:
        require_package("peft", "--lora")
    texts = files.train.by_direction().values() if files and config.train else ()
    most = 2 * _MOST_WARMUP * _SENTENCES
    counts = [count_different(text, most, by_source=False) for text in texts] or [0]
    per_epoch = max(1, math.ceil(max(counts) / (config.batch_sentences or _SENTENCES)))
    defaults: dict[str, Any] = {
        "lr": _RATES[model.is_t5, bool(config.lora)],
        "warmup": min(_MOST_WARMUP, per_epoch // 2),
        "valid_every": max(20, min(_MOST_BETWEEN_VALIDATIONS, per_epoch)),
        "dropout": float(model.config.get(model.dropout_key, 0.1)),
        "label_smoothing": 0.0,
        "max_len": _max_len(config, model),
    }
    if config.batch_tokens is None:
        defaults["batch_sentences"] = _SENTENCES
    if (config.steps, config.minutes, config.patience) == (None,) * 3:
        defaults["epochs"] = _EPOCHS
    if not config.valid:
        by_source = bool(files and files.separates_by_source)
        defaults["holdout"] = min((_holdout(text, by_source) for text in texts), default=0)
    return {name: value for name, value in defaults.items() if name not in chosen}


def special_tokens(prefix: str | None) -> int:
    """Return the most tokens that a sentence gains: a language, an end token and the prefix."""
    return 2 + (len(prefix.encode()) + 1 if prefix else 0)


def _holdout(text: ParallelText, by_source: bool) -> int:
    """Return a tenth of the text, but at least one if that leaves any to train on."""
    count = count_different(text, 10 * _MOST_HELD_OUT, by_source=by_source)
    return max(1, count // 10) if count > 1 else 0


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
