"""Bringing what an earlier release stored into today's form.

This happens in memory whenever a file is read, so a read-only folder opens too. No other module
asks which release wrote a run.
"""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from scrimp.errors import InputError
from scrimp.runs._progress import Progress
from scrimp.runs._record import record_of
from scrimp.settings._config import FILE_LISTS, TINY, USUAL, TrainConfig
from scrimp.text._rules import RULES, RULES_BY_VERSION, TextRules
from scrimp.text._sources import as_lines, under_first_rules

FORMAT_VERSION = 5
DEFAULT_BACKEND = "native"  # of a run whose file names none
_FIRST_WITH_TABLES = 3


class Header(NamedTuple):
    """The keys of a config.toml that are not settings."""

    version: int
    rules: TextRules
    backend: str


def take_header(table: dict[str, Any], path: Path) -> Header:
    """Remove those keys from `table`. A file that a user wrote has none, and is of today."""
    is_a_runs = "format_version" in table
    version = table.pop("format_version", FORMAT_VERSION)
    rules = table.pop("text_rules", 1 if is_a_runs else RULES.version)
    backend = table.pop("backend", DEFAULT_BACKEND)
    if type(rules) is not int or rules not in RULES_BY_VERSION:
        raise InputError(
            f"{path} has text_rules {rules!r}, but this scrimp has up to {RULES.version}. "
            "Upgrade scrimp."
        )
    if type(version) is not int or not 1 <= version <= FORMAT_VERSION:
        raise InputError(
            f"{path} has format_version {version!r}, but this scrimp reads up to "
            f"{FORMAT_VERSION}. Upgrade scrimp."
        )
    return Header(version, RULES_BY_VERSION[rules], str(backend))


def upgraded_settings(settings: dict[str, Any], header: Header) -> dict[str, Any]:
    """Rename the text files, so that each is still read as the kind of file that it was."""
    upgraded = dict(settings)
    for name in FILE_LISTS:
        files = settings.get(name)
        if not isinstance(files, list):
            continue
        if not header.rules.reads_catalogues:
            files = [os.fspath(under_first_rules(file)) for file in files]
        if header.version < _FIRST_WITH_TABLES and name != "mono":
            files = [as_lines(file) for file in files]
        upgraded[name] = files
    return upgraded


def renamed_files(config: TrainConfig, rules: TextRules) -> dict[str, Any]:
    """Return the lists of files that a command which resumes a run under `rules` stands for."""
    if rules.reads_catalogues:
        return {}
    return {
        name: [os.fspath(under_first_rules(file)) for file in getattr(config, name)]
        for name in FILE_LISTS
    }


def kept_defaults(saved: TrainConfig, config: TrainConfig) -> dict[str, Any]:
    """Return the general defaults that the `saved` run uses, and that `config` leaves open.

    A run from before the tiny preset had defaults of its own keeps them when it resumes.
    """
    left_open = [name for name in TINY if getattr(config, name) is None]
    return {name: USUAL[name] for name in left_open if getattr(saved, name) == USUAL[name]}


def upgraded_progress(progress: Progress, settings: dict[str, Any]) -> Progress:
    """A checkpoint that has no record of its settings has to trust those of config.toml."""
    if progress.made_with.get("settings"):
        return progress
    return replace(progress, made_with=record_of(settings, {}))
