"""What a run inherits from its parent, which `--init` names. This does not import torch."""

import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from scrimp.errors import InputError
from scrimp.models._spec import Spec
from scrimp.text._sources import FileName, is_same_code
from scrimp.translation.config._config import (
    PRESET_FIELDS,
    TrainConfig,
    flag,
    given,
    refuse_pretrained_settings,
    sizes,
    ties,
)
from scrimp.translation.config._config_file import HUGGING_FACE
from scrimp.translation.config._resolve import ResolvedRun
from scrimp.translation.config._text_files import TextFiles
from scrimp.translation.run._fine_tuning import fine_tuning_settings
from scrimp.translation.run._folder import RunFolder
from scrimp.translation.run._pretrained import Pretrained

_log = logging.getLogger("scrimp")
_SHAPE = "arch", "tokens", "vocab_size", *PRESET_FIELDS


def is_pretrained(init: FileName | None) -> bool:
    """Return whether `init` names a Hugging Face model, or a run that started from one."""
    if not init:
        return False
    folder = RunFolder(Path(init))
    return not folder.config.is_file() or folder.backend_name() == HUGGING_FACE


def parents_settings(
    config: TrainConfig, files: TextFiles | None, resumed: RunFolder | None = None
) -> dict[str, Any]:
    """Return the settings that the parent determines, or {} without `--init`.

    A `resumed` run stands in for its parent, which need not exist any more.
    """
    if config.init and config.out and Path(config.out).resolve() == Path(config.init).resolve():
        raise InputError(f"--init and --out are both {config.out}. Give a new folder as --out.")
    recorded = _recorded_init(config, resumed) if resumed else {}
    if not (name := config.init and (resumed.path if resumed else config.init)):
        return {}
    parent = RunFolder(Path(name))
    if parent.config.is_file() and not resumed:
        parent.read_trained_run()
    if not is_pretrained(name):
        return recorded | _inherited(config, parent)
    model = Pretrained.find(name)
    _require_shape(config, model.shape(), str(model))
    if config.prefix is None:
        is_run = parent.config.is_file()
        recorded["prefix"] = parent.read_run().config.prefix if is_run else model.prefix
    config = replace(config, **recorded)
    return recorded | fine_tuning_settings(config, model, files)


def _recorded_init(config: TrainConfig, folder: RunFolder) -> dict[str, Any]:
    """Refuse another `--init` than the run's. Return the recorded name if the parent is gone."""
    saved = folder.read_run().config
    if not config.init and not (saved.init and folder.backend_name() == HUGGING_FACE):
        return {}

    def names(each: TrainConfig) -> set[str]:
        """A run and its parent may have moved together."""
        path = Path(each.init or "").resolve()
        return {str(path), os.path.relpath(path, Path(each.out or "").resolve())}

    if not (config.init and saved.init and names(config) & names(saved)):
        raise InputError(
            f"{folder.path} holds a run with other settings: --init was "
            f"{saved.init or 'not given'} and is now {config.init or 'not given'}. Put it back to "
            "resume the run, or give another --out to start a new one."
        )
    return {} if Path(config.init).exists() else {"init": saved.init}


def _require_shape(config: TrainConfig, shape: dict[str, Any], parent: str) -> None:
    chosen = given(config)
    values = {name: getattr(config, name) for name in _SHAPE} | sizes(config)
    for name, theirs in shape.items():
        by_preset = "preset" in chosen and name in PRESET_FIELDS and name not in chosen
        if (name in chosen or by_preset) and values[name] != theirs:
            origin = f" by --preset {config.preset}" * by_preset
            raise InputError(
                f"{flag(name)} is {values[name]}{origin}, but {parent} has {theirs}. "
                "Drop the flags for the model's shape, which --init brings."
            )


def _inherited(config: TrainConfig, parent: RunFolder) -> dict[str, Any]:
    refuse_pretrained_settings(config)
    theirs = parent.read_run().config
    taken = {name: getattr(theirs, name) for name in _SHAPE}
    _require_shape(config, taken, f"the run in {parent.path}")
    if all(getattr(config, name) is None for name in ties(config)):
        taken |= ties(theirs)
    else:  # tied is the default, and saying so could contradict the flags that were given
        untied = (name for name, on in ties(theirs).items() if not on)
        taken |= {name: False for name in untied if getattr(config, name) is None}
    for name in ("share_enc", "share_dec"):
        if getattr(config, name) is None:
            taken[name] = getattr(theirs, name)
    return taken


def inherited_names(run: ResolvedRun, spec: Spec) -> dict[str, str]:
    """Map each weight to the parent's weight with the same role, and language if possible."""
    config = run.config
    parent = RunFolder(Path(config.init or "")).read_run().spec(spec.vocab_size)
    found: dict[str, list[str]] = {}
    for direction in run.objectives.used:
        source, target = (  # an older run may have its codes in capitals
            next((code for code in (own, *codes) if code in codes and is_same_code(code, own)), own)
            for own, codes in zip(direction, (parent.sources, parent.targets), strict=True)
        )
        ours, theirs = spec.toward(direction), parent.toward((source, target))
        for role in filter(parent.roles.get, spec.roles):
            same = theirs.stored(role)
            name = same if same in parent.shapes else parent.stored(role)
            found.setdefault(ours.stored(role), []).append(name)
    _log.info(f"The weights, their shape and the vocabulary come from {config.init}.")
    if merged := [name for name, sources in found.items() if len(set(sources)) > 1]:
        _log.warning(
            f"This run shares {len(merged)} weights, such as {merged[0]}, that {config.init} keeps "
            "apart. Each starts from only one of them, so some of what was learned is lost."
        )
    return {name: sources[0] for name, sources in found.items()}
