"""Matching a new run's weights to those of the run that it starts from."""

import logging
from pathlib import Path

from scrimp.models._spec import Spec
from scrimp.runs._folder import RunFolder
from scrimp.settings._resolve import ResolvedRun
from scrimp.settings._saved import read_run
from scrimp.text._sources import is_same_code

_log = logging.getLogger("scrimp")


def inherited_names(run: ResolvedRun, spec: Spec) -> dict[str, str]:
    """Map each weight to the parent's weight with the same role, and language if possible."""
    config = run.config
    parent = read_run(RunFolder(Path(config.init or ""))).spec(spec.vocab_size)
    found: dict[str, list[str]] = {}
    for direction in run.objectives.used:
        source = _as_spelled_in(parent.sources, direction[0])
        target = _as_spelled_in(parent.targets, direction[1])
        ours = spec.toward(direction)
        theirs = parent.toward((source, target))
        for role in filter(parent.roles.get, spec.roles):
            same = theirs.stored(role)
            name = same if same in parent.shapes else parent.stored(role)
            found.setdefault(ours.stored(role), []).append(name)
    _log.info(f"The weights, their shape and the vocabulary come from {config.init}.")
    merged = [name for name, sources in found.items() if len(set(sources)) > 1]
    if merged:
        _log.warning(
            f"This run shares {len(merged)} weights, such as {merged[0]}, that {config.init} keeps "
            "apart. Each starts from only one of them, so some of what was learned is lost."
        )
    return {name: sources[0] for name, sources in found.items()}


def _as_spelled_in(codes: tuple[str, ...], own: str) -> str:
    """An older run may have its codes in capitals."""
    if own in codes:
        return own
    return next((code for code in codes if is_same_code(code, own)), own)
