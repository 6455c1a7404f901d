"""What a run inherits from its parent, the run named by `--init`. This does not import torch."""

import logging
from pathlib import Path
from typing import Any

from scrimp.errors import InputError
from scrimp.models._spec import Spec
from scrimp.translation.config._config import PRESET_FIELDS, TrainConfig, flag, sizes, ties
from scrimp.translation.config._resolve import ResolvedRun
from scrimp.translation.run._folder import RunFolder

_log = logging.getLogger("scrimp")
_UNSET = TrainConfig()


def parents_settings(config: TrainConfig) -> dict[str, Any]:
    """Return the settings that the parent's weights determine, or {} without `--init`."""
    if not config.init:
        return {}
    parent = RunFolder(Path(config.init))
    if config.out and Path(config.out).resolve() == parent.path.resolve():
        raise InputError(f"--init and --out are both {config.out}. Give a new folder as --out.")
    if config.out and (own := RunFolder(Path(config.out))).model.exists() and own.config.exists():
        parent = own  # so that a resume works without the parent
    theirs = parent.read_run().config
    given = sizes(config) if config.preset != _UNSET.preset else {}
    taken: dict[str, Any] = {}
    for name in ("arch", "tokens", "vocab_size", *PRESET_FIELDS):
        ours, taken[name] = given.get(name, getattr(config, name)), getattr(theirs, name)
        if ours not in (getattr(_UNSET, name), taken[name]):
            raise InputError(
                f"{flag(name)} is {ours}, but the run in {parent.path} has {taken[name]}. "
                "Drop the flags for the model's shape, which --init brings."
            )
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
        ours, theirs = spec.toward(direction), parent.toward(direction)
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
