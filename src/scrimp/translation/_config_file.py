"""Settings as TOML: what `--config` reads and a run folder keeps."""

import difflib
import json
import re
import tomllib
from dataclasses import fields
from pathlib import Path
from typing import Any

from scrimp.errors import InputError
from scrimp.memory._sizes import MIB
from scrimp.text._parallel import TextFile
from scrimp.translation._config import FILE_LISTS, FILES, TrainConfig, check_setting
from scrimp.translation._shape import PRESET_FIELDS

FORMAT_VERSION = 3

_NAMES = [setting.name for setting in fields(TrainConfig)]
# A flag also beats the settings in a file that it would otherwise decide or clash with.
_ALSO_REPLACES = {
    "preset": PRESET_FIELDS,
    "batch_tokens": ("batch_sentences",),
    "batch_sentences": ("batch_tokens",),
    "share_lang_emb": ("share_output_emb",),
}


def config_from(file: Path | None, flags: dict[str, Any]) -> TrainConfig:
    """The file's settings, if there is one, with the flags on top."""
    settings = read_settings(file) if file else {}
    settings.pop("format_version", None)
    for name in flags:
        for replaced in _ALSO_REPLACES.get(name, ()):
            settings.pop(replaced, None)
    if flags.get("share_output_emb") is False and settings.get("share_decpro_emb"):
        del settings["share_decpro_emb"]
    return TrainConfig(**settings | flags)


def read_settings(path: Path) -> dict[str, Any]:
    """Checked settings by field name, and `format_version` if the file has one."""
    text, table = _parse(path)
    version = table.get("format_version", FORMAT_VERSION)
    if type(version) is not int or not 1 <= version <= FORMAT_VERSION:
        raise InputError(
            f"{path} has format_version {version!r}, but this scrimp reads up to "
            f"{FORMAT_VERSION}. Upgrade scrimp."
        )
    settings = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        try:
            if name in settings:
                raise InputError(f"{key} is given twice. Remove one.")
            if name in _NAMES:
                check_setting(name, value)
            elif key != "format_version":
                close = difflib.get_close_matches(name, _NAMES, n=1)
                hint = f"Did you mean {close[0]}?" if close else "See scrimp train --help."
                raise InputError(f"{key!r} is not a setting. {hint}")
        except InputError as error:
            found = re.search(rf"^[ \t]*[\"'\[]*{re.escape(key)}\b", text, re.MULTILINE)
            line = text.count("\n", 0, found.start() if found else 0) + 1
            raise InputError(f"{path}, line {line}: {error}") from None
        settings[name] = value
    return settings


def to_toml(config: TrainConfig) -> str:
    """Paths are made absolute, so that the file holds from any working directory."""
    lines = [f"format_version = {FORMAT_VERSION}"]
    for name in _NAMES:
        value = getattr(config, name)
        if name in FILE_LISTS:
            value = [TextFile.named(file).absolute_name() for file in value]
        elif name in FILES and value is not None:
            value = str(Path(value).absolute())
        if value is None:
            lines.append(f"# {name} is not set")
        else:  # these JSON values are TOML too, once DEL is escaped
            written = json.dumps(value, ensure_ascii=False).replace("\x7f", r"\u007f")
            lines.append(f"{name} = {written}")
    return "\n".join([*lines, ""])


def _parse(path: Path) -> tuple[str, dict[str, Any]]:
    try:
        with path.open("rb") as file:
            raw = file.read(MIB + 1)
        if len(raw) > MIB:
            raise ValueError("it is larger than 1 MiB")
        text = raw.decode("utf-8-sig")
        return text, tomllib.loads(text)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(
            f'{path} is not TOML in UTF-8: {error}. Write one setting a line: memory = "1GiB"'
        ) from error
