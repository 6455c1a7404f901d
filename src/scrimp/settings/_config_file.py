"""Reading and writing settings as TOML, for `--config` and for a run folder's config.toml."""

import difflib
import re
import tomllib
from collections.abc import Collection, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import tomli_w

from scrimp.errors import InputError
from scrimp.memory._sizes import MIB
from scrimp.settings._config import (
    FILE_LISTS,
    FILES,
    PRESET_FIELDS,
    TrainConfig,
    check_setting,
)
from scrimp.settings._text_files import TextFiles
from scrimp.settings._upgrade import (
    DEFAULT_BACKEND,
    FORMAT_VERSION,
    Header,
    take_header,
    upgraded_settings,
)
from scrimp.text._reading import read_lines
from scrimp.text._sources import FileName, absolute_names

# tomllib takes quadratic time and memory in the number of parts of a dotted key.
_DEEP_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){64}""")
_NAMES = [setting.name for setting in fields(TrainConfig)]
# A flag also overrides the file's settings that it implies or conflicts with.
_ALSO_REPLACES = {
    "preset": PRESET_FIELDS,
    "batch_tokens": ("batch_sentences",),
    "batch_sentences": ("batch_tokens",),
    "share_lang_emb": ("share_output_emb",),
}


def config_from(file: Path | None, flags: dict[str, Any]) -> TrainConfig:
    return TrainConfig(**given_settings(file, flags))


def given_settings(file: Path | None, flags: dict[str, Any]) -> dict[str, Any]:
    """Return the settings in `file`, if one is given, overridden by `flags`."""
    settings = _read_settings(file) if file else {}
    for name in flags:
        for replaced in _ALSO_REPLACES.get(name, ()):
            settings.pop(replaced, None)
    if flags.get("share_output_emb") is False and settings.get("share_decpro_emb"):
        del settings["share_decpro_emb"]
    return settings | flags


def read_header(path: Path) -> Header:
    _, table = _parse(path)
    return take_header(table, path)


def _read_settings(path: Path) -> dict[str, Any]:
    """Return the file's settings by field name, each checked."""
    text, table = _parse(path)
    header = take_header(table, path)
    settings = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        try:
            if isinstance(value, dict):
                raise InputError(f"there are no sections. Remove the heading [{key[:60]}].")
            if name in settings:
                raise InputError(f"{key} is given twice. Remove one.")
            if name in _NAMES:
                check_setting(name, value)
            else:
                close = difflib.get_close_matches(name[:60].lower(), _NAMES, n=1)
                hint = f"Did you mean {close[0]}?" if close else "See scrimp train --help."
                raise InputError(f"{key[:60]!r} is not a setting. {hint}")
        except InputError as error:
            found = re.search(rf"^[ \t]*[\"'\[]*{re.escape(key)}\b", text, re.MULTILINE)
            line = text.count("\n", 0, found.start() if found else 0) + 1
            raise InputError(f"{path}, line {line}: {error}") from None
        settings[name] = value
    return upgraded_settings(settings, header)


def to_toml(
    config: TrainConfig,
    files: TextFiles,
    backend: str = DEFAULT_BACKEND,
    left_out: Collection[str] = (),
) -> str:
    """Return the settings as TOML, with absolute paths that work from any directory."""
    lines = [f"format_version = {FORMAT_VERSION}", f"text_rules = {files.reading.rules.version}"]
    if backend != DEFAULT_BACKEND:
        lines.append(f'backend = "{backend}"')
    for name in _NAMES:
        if name in left_out:
            continue
        value = getattr(config, name)
        if name == "mono":
            value = [file.absolute_name() for file in files.by_setting[name]]
        elif name in FILE_LISTS:
            value = absolute_names(files.by_setting[name]) or _absolute(value)
        elif name in FILES and value is not None and (name != "init" or Path(value).exists()):
            value = str(Path(value).absolute())
        if value is None:
            lines.append(f"# {name} is not set")
        else:
            lines.append(tomli_w.dumps({name: value}).rstrip("\n"))
    return "\n".join([*lines, ""])


def _absolute(names: Sequence[FileName]) -> list[str]:
    """Return the names of files that are not read as pairs."""
    return [str(Path(name).expanduser().absolute()) for name in names]


def _parse(path: Path) -> tuple[str, dict[str, Any]]:
    lines = []
    chars = 0
    for number, line in enumerate(read_lines(path, "utf-8"), start=1):
        chars += len(line) + 1
        if chars > MIB or _DEEP_KEY.search(line):
            raise InputError(
                f"{path}, line {number}: settings may have {MIB:,} characters, and keys 64 parts. "
                "Check that this is the right file."
            )
        lines.append(line)
    text = "\n".join([*lines, ""])
    try:
        return text, tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        too_deep = isinstance(error, RecursionError)
        reason = "it is nested too deeply" if too_deep else str(error)[:200]
        raise InputError(
            f'{path} is not TOML: {reason}. Write one setting a line, as in memory = "1GiB", and '
            "put a path that has backslashes in single quotes."
        ) from error
