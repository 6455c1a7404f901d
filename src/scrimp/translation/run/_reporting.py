"""`scrimp report`: writing a run folder's HTML report. This module does not import torch."""

from pathlib import Path

from scrimp.errors import InputError
from scrimp.report._curves import Curves
from scrimp.report._page import HEAD, page
from scrimp.text._parallel import listed
from scrimp.translation.config._config_file import HUGGING_FACE
from scrimp.translation.run._folder import Progress, RunFolder
from scrimp.utils._files import write_whole


def write_report(folder: RunFolder, progress: Progress | None = None) -> Path:
    """Write report.html and return its path. `progress` defaults to the newest checkpoint's."""
    run, path = folder.read_run(), folder.report
    if path.exists() and not _is_ours(path):
        raise InputError(f"{path} is not a report of scrimp's, so it stays. Move it away.")
    progress = progress or folder.peek_progress() or Progress()
    config = run.config
    layers = f"{config.n_enc_layers} + {config.n_dec_layers} layers of width {config.dim}"
    model = f"{config.arch} with {layers}"
    if folder.backend_name() == HUGGING_FACE:
        model = str(config.init) + (f" with LoRA of rank {config.lora}" if config.lora else "")
    summary = f"{listed(run.objectives.directions)}. {model}, trained by {config.optimizer}."
    title, curves = folder.path.resolve().name, Curves(folder.log)
    text = page(title, summary, curves, progress.memory_parts, progress.samples)
    write_whole(path, text.encode(errors="replace"))
    return path


def _is_ours(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(HEAD)) == HEAD.encode()
