"""Reading and writing settings as TOML, for `--config` and for a run folder's config.toml."""

import difflib
import json
import re
import tomllib
from dataclasses import fields
from pathlib import Path
from typing import Any

from scrimp.errors import InputError
from scrimp.memory._sizes import MIB
from scrimp.text._reading import read_lines
from scrimp.text._sources import absolute_names, as_lines, under_first_rules
from scrimp.text.tabular._file import RULES
from scrimp.translation.config._config import (
    FILE_LISTS,
    FILES,
    PRESET_FIELDS,
    TrainConfig,
    check_setting,
    settings_in,
)
from scrimp.translation.config._text_files import TextFiles

FORMAT_VERSION = 5
NATIVE = "native"  # the backend of a run whose file names none
HUGGING_FACE = "huggingface"

# tomllib takes quadratic time and memory in the number of parts of a dotted key.
_DEEP_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){64}""")
_NAMES = [setting.name for setting in fields(TrainConfig)]
NOT_FOR_PRETRAINED = {*settings_in("Model", "Sharing"), "tokens", "vocab_size"} - {"dropout"}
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


def _read_settings(path: Path) -> dict[str, Any]:
    """Return the file's settings by field name, each checked."""
    text, table = _parse(path)
    version = table.pop("format_version", FORMAT_VERSION)
    table.pop("backend", None)
    rules = table.pop("text_rules", 1 if "format_version" in text else RULES)
    if type(rules) is not int or not 1 <= rules <= RULES:
        raise InputError(
            f"{path} has text_rules {rules!r}, but this scrimp has up to {RULES}. Upgrade scrimp."
        )
    if type(version) is not int or not 1 <= version <= FORMAT_VERSION:
        raise InputError(
            f"{path} has format_version {version!r}, but this scrimp reads up to "
            f"{FORMAT_VERSION}. Upgrade scrimp."
        )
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
        if rules < 2 and name in FILE_LISTS and isinstance(value, list):
            value = list(map(under_first_rules, value))
        is_plain_text = version < 3 and name in ("train", "valid") and isinstance(value, list)
        settings[name] = list(map(as_lines, value)) if is_plain_text else value
    return settings


def to_toml(config: TrainConfig, files: TextFiles, backend: str = NATIVE) -> str:
    """Return the settings as TOML, with absolute paths that work from any directory."""
    lines = [f"format_version = {FORMAT_VERSION}", f"text_rules = {files.reading.rules}"]
    if backend != NATIVE:
        lines.append(f'backend = "{backend}"')
    for name in _NAMES:
        value = getattr(config, name)
        if backend == HUGGING_FACE and name in NOT_FOR_PRETRAINED:
            continue
        if name == "mono":
            value = [file.absolute_name() for file in files.by_setting[name]]
        elif name in FILE_LISTS:
            value = absolute_names(files.by_setting[name])
        elif name in FILES and value is not None and (name != "init" or Path(value).exists()):
            value = str(Path(value).absolute())
        if value is None:
            lines.append(f"# {name} is not set")
        else:  # these JSON values are TOML too, once DEL is escaped
            written = json.dumps(value, ensure_ascii=False).replace("\x7f", r"\u007f")
            lines.append(f"{name} = {written}")
    return "\n".join([*lines, ""])


def rules_in(path: Path) -> int:
    """Return the version of the rules by which a run reads its text."""
    rules = _parse(path)[1].get("text_rules")
    return rules if isinstance(rules, int) and 1 <= rules <= RULES else 1


def backend_in(path: Path) -> str:
    return str(_parse(path)[1].get("backend", NATIVE))


def _parse(path: Path) -> tuple[str, dict[str, Any]]:
    lines, chars = [], 0
    for number, line in enumerate(read_lines(path, "utf-8"), start=1):
        if (chars := chars + len(line) + 1) > MIB or _DEEP_KEY.search(line):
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
