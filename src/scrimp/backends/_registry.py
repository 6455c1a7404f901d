"""The backends by name. One is chosen before torch is imported, and its code loads later."""

from contextlib import suppress
from pathlib import Path

from scrimp.backends._registration import Registration
from scrimp.backends.causal._registration import Causal
from scrimp.backends.huggingface._registration import HuggingFace
from scrimp.backends.native._registration import Native
from scrimp.backends.packed._folder import FILES as PACKED_FILES
from scrimp.backends.packed._folder import PackedFolder, is_packed
from scrimp.backends.packed._registration import Packed
from scrimp.errors import InputError
from scrimp.runs._folder import RunFolder
from scrimp.runs._record import changes
from scrimp.settings._config import TrainConfig
from scrimp.settings._config_file import read_header
from scrimp.settings._resolve import ResolvedRun
from scrimp.settings._saved import Wishes, recorded_settings
from scrimp.text._sources import UNNAMED, Direction

# A later one is asked first whether it takes a model.
BACKENDS: dict[str, Registration] = {
    each.name: each for each in (Native(), HuggingFace(), Causal(), Packed())
}


def backend_for(config: TrainConfig) -> Registration:
    """Return the backend of a new run: its parent run's, or the last that accepts it."""
    if config.init:
        parent = RunFolder(Path(config.init))
        if parent.config.is_file():
            return backend_of(parent)
    return next(each for each in reversed(BACKENDS.values()) if each.accepts(config))


def backend_of(folder: RunFolder) -> Registration:
    """Return the backend of a run, a Hugging Face folder or a name on the hub."""
    if not folder.config.is_file():
        return backend_for(TrainConfig(init=folder.path))
    name = read_header(folder.config).backend
    if name not in BACKENDS:
        raise InputError(f"{folder.config} names an unknown backend, {name!r}. Upgrade scrimp.")
    return BACKENDS[name]


def read_trained_run(folder: RunFolder) -> ResolvedRun:
    """Read the settings. Refuse them or the vocabulary if the weights were made with others."""
    backend = backend_of(folder)
    run = backend.read_run(folder)
    record = folder.model_record()
    model = folder.model.name
    now = recorded_settings(run.config, backend.unused_settings)
    if changed := changes(record.get("settings", {}), now):
        raise InputError(
            f"{folder.config} does not match {model}, which was made with other "
            f"settings: {changed}. Put them back, or restore the run's own {model}."
        )
    for name in folder.changed_files(record):
        path = folder.path / name
        state = "is not the one" if path.exists() else "is missing. It is one"
        raise InputError(
            f"{path} {state} that {model} was made with. Restore it, or "
            "repeat the run's scrimp train command, which tries to if the file is moved away."
        )
    return run


def open_model(folder: RunFolder, wishes: Wishes) -> tuple[ResolvedRun, Registration]:
    """Return the settings and the backend of a run, a Hugging Face folder or a model on the hub."""
    backend = backend_of(folder)
    run = read_trained_run(folder) if folder.config.is_file() else backend.as_a_run(folder)
    return backend.for_inference(run, folder, wishes), backend


def known_directions(folder: RunFolder) -> list[Direction]:
    """Return the directions of a run or a packed export. No other model's can be read as fast."""
    if folder.config.is_file():
        return backend_of(folder).read_run(folder).objectives.directions
    if is_packed(folder.path):
        return PackedFolder(folder.path).manifest.directions
    return [UNNAMED]


def names_its_own_languages(folder: RunFolder) -> bool:
    """A Hugging Face model has other names for its languages, and may know more of them."""
    if not folder.config.is_file() and is_packed(folder.path):
        return PackedFolder(folder.path).manifest.is_pretrained
    return backend_of(folder).is_pretrained


def is_a_models_file(path: Path, model: Path) -> bool:
    """Return whether `path`, by any name, belongs to a run, a packed export or `model`."""
    small_files = [name for backend in BACKENDS.values() for name in backend.file_names]
    for name in path.absolute(), path.resolve():
        if name.name in PACKED_FILES and name.exists() and is_packed(name.parent):
            return True
        for folder in map(RunFolder, name.parents[:2]):
            own = [folder.config, folder.model, folder.log, folder.report]
            own += [folder.path / each for each in small_files]
            is_own = name in own or name.parent in (folder.checkpoints, folder.corpus)
            with suppress(OSError):
                if is_own and folder.is_ours():
                    return True
    # A hard link, or a link into the hub's cache, gives the same file another folder.
    folder = RunFolder(model)
    files = [folder.config, folder.log, *(model / name for name in small_files)]
    files += [*model.glob("*.safetensors"), *model.glob("pytorch_*.bin")]
    return path.exists() and any(file.exists() and file.samefile(path) for file in files)
