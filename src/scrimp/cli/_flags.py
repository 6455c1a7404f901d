"""The flags of `train` and `plan`, made from the fields of `TrainConfig`."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import Field, fields
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args, get_origin

from cyclopts import Group, Parameter

from scrimp.runs._record import flag
from scrimp.settings._config import FILE_LISTS, USUAL, TrainConfig

_Command = TypeVar("_Command", bound=Callable[..., None])
_FILE_LISTS = (*map(flag, FILE_LISTS), "--test", "--columns")
_GROUPS = {
    name: Group.create_ordered(name)
    for name in dict.fromkeys(setting.metadata["group"] for setting in fields(TrainConfig))
}

ConfigFile = Annotated[
    Path | None, Parameter(help="TOML settings, which flags override.", group=_GROUPS["Files"])
]
FileList = Annotated[list[str], Parameter(consume_multiple=1, negative=(), json_list=False)]
Columns = Annotated[list[str] | None, Parameter(consume_multiple=1, negative=(), json_list=False)]


def with_training_flags(command: _Command) -> _Command:
    """Give `command` one flag for each setting. Its `**flags` receives the flags that are given."""
    signature = inspect.signature(command)
    own = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD]
    parameters = [*map(_parameter, fields(TrainConfig)), *own]
    command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {each.name: each.annotation for each in parameters}
    return command


def _parameter(setting: Field[Any]) -> inspect.Parameter:
    hint: Any = setting.type
    default = USUAL.get(setting.name, setting.default)  # for the help alone
    if get_origin(hint) is Sequence:
        hint = FileList
        default = None
    elif setting.name in USUAL:
        hint, _ = get_args(hint)  # None is no value to type
    elif setting.name == "columns":
        hint = Columns
    elif str in get_args(hint):  # sizes, schedules and paths stay as typed
        hint = str | None
    help_ = Parameter(help=setting.metadata["help"], group=_GROUPS[setting.metadata["group"]])
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(setting.name, kind, default=default, annotation=Annotated[hint, help_])


def normalised(words: Sequence[str]) -> list[str]:
    """Accept underscores in flags, and let a later list of files replace an earlier one."""
    groups: list[tuple[str, list[str]]] = [("", [])]  # each flag's name, with all of its words
    for word in words:
        if word.startswith("--"):
            name, equals, value = word.partition("=")
            name = name.replace("_", "-")
            if name in _FILE_LISTS:
                groups = [(earlier, own) for earlier, own in groups if earlier != name]
            groups.append((name, [name + equals + value]))
        else:
            _, latest = groups[-1]
            latest.append(word)
    return [word for _, own in groups for word in own]
