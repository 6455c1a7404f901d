"""Choosing a run's task, and having it check its files. This module does not import torch."""

from typing import NamedTuple

from scrimp.backends._registration import CHAT
from scrimp.backends._registry import backend_for, backend_of
from scrimp.errors import ScrimpError
from scrimp.runs._folder import RunFolder
from scrimp.settings._config import TrainConfig
from scrimp.tasks.chat import _opening as chat
from scrimp.tasks.translation.training import _opening as translation


class Opened(NamedTuple):
    task: str
    opening: object  # the task's own


Found = Opened | ScrimpError | None  # rank 0's result or error; None on the other ranks


def open_run(config: TrainConfig, folder: RunFolder) -> Opened:
    progress = folder.find_progress()
    backend = backend_of(folder) if progress else backend_for(config)
    task = chat if backend.task == CHAT else translation
    return Opened(backend.task, task.open_run(config, folder, progress))


def open_for_plan(config: TrainConfig, *, sizes_given: bool) -> Opened:
    backend = backend_for(config)
    task = chat if backend.task == CHAT else translation
    return Opened(backend.task, task.open_for_plan(config, sizes_given=sizes_given))
