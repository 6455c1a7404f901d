"""`scrimp report`: writing a run folder's HTML report. This module does not import torch."""

from pathlib import Path

from scrimp.backends._registry import backend_of
from scrimp.errors import InputError
from scrimp.report._curves import Curves
from scrimp.report._page import HEAD, page
from scrimp.runs._folder import RunFolder
from scrimp.runs._progress import Progress
from scrimp.settings._saved import read_config
from scrimp.text._parallel import listed
from scrimp.utils._files import write_whole


def write_report(folder: RunFolder, progress: Progress | None = None) -> Path:
    """Write report.html and return its path. `progress` defaults to the newest checkpoint's."""
    read_config(folder)  # which refuses a folder that is no run
    backend = backend_of(folder)
    run = backend.read_run(folder)
    path = folder.report
    if path.exists() and not _is_ours(path):
        raise InputError(f"{path} is not a report of scrimp's, so it stays. Move it away.")
    progress = progress or folder.peek_progress() or Progress()
    summary = f"{backend.describe(run)}, trained by {run.update.optimizer}."
    if run.files.train.files or run.config.mono:
        summary = f"{listed(run.objectives.directions)}. {summary}"
    title = folder.path.resolve().name
    text = page(title, summary, Curves(folder.log), progress.memory_parts, progress.samples)
    write_whole(path, text.encode(errors="replace"))
    return path


def _is_ours(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(HEAD)) == HEAD.encode()
