"""Write flags.md from the command line's own definitions: python docs/write_flags.py"""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal, get_args, get_origin

from cyclopts import Argument

from scrimp.cli._commands import app

COMMANDS = ("train", "plan", "generate", "translate", "score", "report", "export", "demo")
HEAD = """# Flags

`scrimp COMMAND --help` shows the same. Underscores do as well as hyphens, a switch has a `--no-`
form, and a later flag beats an earlier one. The flags of `train` are also the keys of a `--config`
file and the fields of `scrimp.TrainConfig`.
"""


def arguments(command: str) -> list[Argument]:
    return list(app[command].assemble_argument_collection())


def row(argument: Argument) -> str:
    default, meaning = argument.field_info.default, argument.parameter.help
    for hint in argument.hint, *get_args(argument.hint):
        if get_origin(hint) is Literal:
            meaning = ", ".join(f"`{choice}`" for choice in get_args(hint)) + f". {meaning}"
    shown = "" if argument.required or default is None or default is False else f"`{default}`"
    return f"| `{argument.name}` | {shown} | {meaning} |"


def section(command: str) -> Iterator[str]:
    yield f"## scrimp {command}\n\n{app[command].help}\n"
    groups: dict[str, list[Argument]] = {}
    for argument in arguments(command):
        named = [group.name for group in argument.parameter.group] if command == "train" else []
        groups.setdefault("".join(named), []).append(argument)
    if command == "plan":
        yield "It takes the flags of `train`, and `--json`.\n"
        return
    for name, members in groups.items():
        head = [f"| {name or 'Flag'} | Default | Meaning |", "|---|---|---|"]
        yield "\n".join([*head, *map(row, members), ""])


def page() -> str:
    return "\n".join([HEAD, *(part for command in COMMANDS for part in section(command))])


if __name__ == "__main__":
    Path(__file__).with_name("flags.md").write_text(page(), "utf-8")
