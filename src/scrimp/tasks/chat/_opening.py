"""The start of a chat run: rank 0 checks the examples and fills in the settings."""

import math
from dataclasses import dataclass, replace
from datetime import date
from typing import Any

from scrimp.backends._parent import parents_settings
from scrimp.backends.causal._files import CausalFiles
from scrimp.backends.causal._registration import Causal, resolve_for_causal
from scrimp.errors import InputError
from scrimp.runs._folder import RunFolder
from scrimp.runs._progress import Progress
from scrimp.runs._record import flag
from scrimp.settings._config import TrainConfig
from scrimp.settings._resolve import ResolvedRun
from scrimp.settings._text_files import TextFiles
from scrimp.settings._values import column_names
from scrimp.tasks._resuming import check_same_settings, restore_small_files
from scrimp.tasks.chat._examples import Examples
from scrimp.tasks.chat._survey import Survey, survey
from scrimp.text._sources import Reading, absolute_names
from scrimp.text.conversations._files import holds_examples
from scrimp.text.conversations._prompts import check_prompt, usual_prompt

_EXAMPLES = 8  # in an update
_EPOCHS = 2
_WARMUP_SHARE = 10  # of an epoch
_MOST_WARMUP = 100
# A validation also saves, so it should come often. But each takes as long as a few updates.
_FEWEST_BETWEEN_VALIDATIONS = 20
_MOST_BETWEEN_VALIDATIONS = 200


@dataclass(frozen=True)
class Opening:
    """Everything that is known about a run before its examples become tokens."""

    run: ResolvedRun
    model: CausalFiles  # of the parent, or of the run itself if it is resuming
    survey: Survey | None  # None for a plan that has no files
    progress: Progress
    decided: dict[str, Any]  # settings that follow from files, which other machines may not have


def open_run(config: TrainConfig, folder: RunFolder | None, progress: Progress | None) -> Opening:
    resumed = folder if progress else None
    if resumed and progress:
        restore_small_files(config, Causal(), progress, resumed)
    decided = parents_settings(config, None, resumed)
    model = CausalFiles.find(resumed.path if resumed else str(config.init))
    decided |= _wording(replace(config, **decided), model)
    run = resolve_for_causal(replace(config, **decided))
    found = survey(Examples.for_training(run), Examples.for_validation(run), config.holdout)
    decided |= _by_amount(config, found)
    run = resolve_for_causal(replace(config, **decided))
    if folder and run.length.patience and not found.validated:
        raise InputError("--patience counts validations, so it needs --valid or --holdout.")
    if resumed and progress:
        check_same_settings(run.config, Causal(), progress, resumed)
        _check_same_data(found, progress, resumed)
    else:
        # Some templates write the date, which must not change when the run resumes.
        progress = Progress(fingerprints=found.fingerprints | {"date": [str(date.today())]})
    return Opening(run, model, found, progress, decided | _pair_files(run))


def open_for_plan(config: TrainConfig, *, sizes_given: bool) -> Opening:
    """Without files, the plan is for examples as long as `--max-len`."""
    if config.train:
        return open_run(config, None, None)
    if config.max_len is None:
        raise InputError("A plan is made for the longest example. Give --train, or --max-len.")
    decided = parents_settings(config, None) | _batch(config)
    run = resolve_for_causal(replace(config, **decided))
    progress = Progress(fingerprints={"date": [str(date.today())]})
    return Opening(run, CausalFiles.find(str(config.init)), None, progress, decided)


def _wording(config: TrainConfig, model: CausalFiles) -> dict[str, Any]:
    """Give files of pairs a prompt. That is what tells them from conversations from here on."""
    reading = Reading(config.encoding, column_names(config.columns), header=config.header)
    if config.prompt is not None:
        check_prompt(config.prompt)
        return {}
    if holds_examples(config.train[0], reading):
        return {}
    has_template = config.template is not False and model.has_template()
    direction = TextFiles(config).train.direction()
    return {"prompt": usual_prompt(direction, has_template=has_template)}


def _batch(config: TrainConfig) -> dict[str, Any]:
    if config.batch_tokens is None and config.batch_sentences is None:
        return {"batch_sentences": _EXAMPLES}
    return {}


def _by_amount(config: TrainConfig, found: Survey) -> dict[str, Any]:
    """Return the defaults that follow from the number of examples."""
    per_epoch = math.ceil(found.count / (config.batch_sentences or _EXAMPLES))
    between = min(_MOST_BETWEEN_VALIDATIONS, max(_FEWEST_BETWEEN_VALIDATIONS, per_epoch))
    defaults = {
        "warmup": min(_MOST_WARMUP, per_epoch // _WARMUP_SHARE),
        "valid_every": between,
        "holdout": len(found.held_out),
    }
    limits = config.steps, config.minutes, config.patience
    if all(limit is None for limit in limits):
        defaults["epochs"] = _EPOCHS
    left_open = {name: value for name, value in defaults.items() if getattr(config, name) is None}
    return left_open | _batch(config)


def _pair_files(run: ResolvedRun) -> dict[str, Any]:
    """Name files of pairs so that their languages are known without reading them."""
    listed = run.files.by_setting.items()
    return {name: absolute_names(files) for name, files in listed if files}


def _check_same_data(found: Survey, progress: Progress, folder: RunFolder) -> None:
    for name, now in found.fingerprints.items():
        if now != progress.fingerprints.get(name):
            raise InputError(
                f"Since the run in {folder.path} began, the examples of {flag(name)} changed. "
                "Restore them to resume it, or give another --out to start a new one."
            )
