"""What a run inherits from its parent, which `--init` names. This does not import torch."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from scrimp.backends._registry import backend_for, backend_of, read_trained_run
from scrimp.errors import InputError
from scrimp.runs._folder import RunFolder
from scrimp.settings._config import TrainConfig
from scrimp.settings._saved import read_config
from scrimp.settings._text_files import TextFiles


def parents_settings(
    config: TrainConfig, files: TextFiles | None, resumed: RunFolder | None = None
) -> dict[str, Any]:
    """Return the settings that the parent determines, or {} without `--init`.

    A `resumed` run stands in for its parent, which need not exist any more.
    """
    if config.init and config.out and Path(config.out).resolve() == Path(config.init).resolve():
        raise InputError(f"--init and --out are both {config.out}. Give a new folder as --out.")
    recorded = _recorded_init(config, resumed) if resumed else {}
    if not config.init:
        return {}
    parent = resumed or RunFolder(Path(config.init))
    if parent.config.is_file() and not resumed:
        read_trained_run(parent)
    config = replace(config, **recorded)
    backend = backend_of(resumed) if resumed else backend_for(config)
    return recorded | backend.inherited_settings(config, parent, files)


def _recorded_init(config: TrainConfig, folder: RunFolder) -> dict[str, Any]:
    """Refuse another `--init` than the run's. Return the recorded name if the parent is gone."""
    saved = read_config(folder)
    needs_parent = saved.init and backend_of(folder).is_pretrained
    if not config.init and not needs_parent:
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
