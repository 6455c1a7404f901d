"""What a run takes from the one that `--init` names. This imports no torch."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from scrimp.errors import InputError
from scrimp.ranks._launch import launch
from scrimp.translation._config import TrainConfig, resolved
from scrimp.translation._naming import flag
from scrimp.translation._objectives import Objectives
from scrimp.translation._run_folder import RunFolder
from scrimp.translation._shape import PRESET_FIELDS, model_spec, sizes, ties
from scrimp.translation._spec import Spec

_UNSET = TrainConfig()


def with_parents_shape(config: TrainConfig) -> TrainConfig:
    """The settings, with those that the parent's weights decide filled in."""
    if not config.init:
        return config
    parent = RunFolder(Path(config.init))
    if config.out and Path(config.out).resolve() == parent.path.resolve():
        raise InputError(f"--init and --out are both {config.out}. Give a new folder as --out.")
    if config.out and (own := RunFolder(Path(config.out))).model.exists() and own.config.exists():
        parent = own  # a resume needs no parent any more
    elif not launch().leads and not parent.config.exists():
        return config  # on another machine; the ranks compare their settings later
    theirs = resolved(parent.read_config())
    given = sizes(config) if config.preset != _UNSET.preset else {}
    taken: dict[str, Any] = {}
    for name in ("arch", "tokens", *PRESET_FIELDS):
        ours, taken[name] = given.get(name, getattr(config, name)), getattr(theirs, name)
        if ours not in (getattr(_UNSET, name), taken[name]):
            raise InputError(
                f"{flag(name)} is {ours}, but the weights in {parent.path} have {taken[name]}. "
                "Drop the flags for the model's shape, which --init brings."
            )
    if all(getattr(config, name) is None for name in ties(config)):
        taken |= ties(theirs)
    for name in ("share_enc", "share_dec"):
        if getattr(config, name) is None:
            taken[name] = getattr(theirs, name)
    return replace(config, **taken)


def inherited_names(config: TrainConfig, spec: Spec) -> dict[str, str]:
    """For each weight, the parent's that has its role: in the same language if there is one."""
    parent = model_spec(RunFolder(Path(config.init or "")).read_config(), spec.vocab_size)
    names: dict[str, str] = {}
    for direction in Objectives(config).used:
        ours, theirs = spec.toward(direction), parent.toward(direction)
        for role in filter(parent.roles.get, spec.roles):
            same = theirs.stored(role)
            names.setdefault(
                ours.stored(role), same if same in parent.shapes else parent.stored(role)
            )
    return names
