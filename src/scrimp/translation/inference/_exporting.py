"""`scrimp export`: writing one direction of a trained run for another inference engine."""

from pathlib import Path

from scrimp.translation.backends._registry import BACKENDS, backend_of
from scrimp.translation.inference._directions import pick_direction
from scrimp.translation.run._folder import RunFolder


def export(
    folder: RunFolder, out: Path, source: str | None, target: str | None, quantization: str
) -> None:
    run = folder.read_run()
    direction = pick_direction(run.objectives.directions, source, target, ("--from", "--to"))
    BACKENDS[backend_of(folder)].load().export(run, folder, direction, out, quantization)
