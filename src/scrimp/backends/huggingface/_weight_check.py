"""Checking that a pretrained model's weight files are whole, without loading the model."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from scrimp.backends.huggingface._hub_model import read_json
from scrimp.backends.huggingface._pretrained import Pretrained
from scrimp.checkpoint._tensor_file import DamagedFile, read_metadata
from scrimp.errors import InputError
from scrimp.runs._folder import RunFolder

Shapes = dict[str, tuple[int, ...]]

# In the order in which transformers looks for them.
_ENTRY_POINTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_LFS_POINTER = b"version https://git-lfs"
_ZIP = b"PK\x03\x04"
_LENGTH_BYTES = 8  # before each storage, in torch's old format
_WAY_OUT = "Download or copy it again."


class WeightFiles:
    """The files that transformers would load a model's weights from.

    Creating it fetches them, and refuses any that is missing or cut short.
    """

    def __init__(self, model: Pretrained) -> None:
        self._model = model
        run = RunFolder(model.folder)
        self._is_run = run.config.is_file()
        if self._is_run:
            run.model_metadata()  # its errors say how a run gets its model back
        model.weight_files()  # fetches them
        entries = (model.folder / name for name in _ENTRY_POINTS)
        entry = next(path for path in entries if path.is_file())
        if entry.suffix == ".json":
            self._shards = _shards_in(entry)
            self.paths = [entry, *self._shards]
        else:
            self._shards = [entry]
            self.paths = [entry]
        self._stamps = list(map(_stamp, self.paths))
        self._shapes: Shapes = {}
        for path in self._shards:
            self._shapes |= _shapes_in(path)

    def require_checksums(self) -> None:
        """Read the files in full. Those that scrimp wrote have a checksum to compare."""
        if self._is_run:
            return  # it is checked already
        for path in self._shards:
            if path.suffix == ".safetensors":
                _require_safetensors(path, verify=True)

    def require_weights_of(self, skeleton: Any) -> None:
        """Refuse the files unless they hold each weight of transformers' model, in its shape."""
        # A file that was saved from the model without its head has no prefix on its names.
        prefix = f"{skeleton.base_model_prefix}."
        stored = {name.removeprefix(prefix): shape for name, shape in self._shapes.items()}
        tied: dict[torch.Tensor, list[str]] = defaultdict(list)
        for name, weight in skeleton.named_parameters(remove_duplicate=False):
            tied[weight].append(name)
        for weight, names in tied.items():
            bare = [name.removeprefix(prefix) for name in names]
            shapes = [stored[name] for name in bare if name in stored]
            if not shapes and not self._model.family.is_computed(names[0]):
                raise InputError(f"{self._model} lacks the weight {names[0]}. Restore its files.")
            for shape in shapes:
                if shape != tuple(weight.shape):
                    raise InputError(
                        f"{names[0]} in {self._model} has the shape {shape}, but its config.json "
                        f"gives {tuple(weight.shape)}. Restore the model's own files."
                    )

    def require_unchanged(self) -> None:
        """Refuse what was read from the files if they have changed since they were checked."""
        if self._is_run:
            return  # training replaces its one file whole, so either version is right
        has_same_weights = list(map(_stamp, self.paths)) == self._stamps
        has_same_config = read_json(self._model.folder / "config.json") == self._model.config
        if not (has_same_weights and has_same_config):
            raise InputError(
                f"{self._model} changed while it was read. Run the same command again once "
                "nothing else writes to it."
            )


def _shards_in(index: Path) -> list[Path]:
    contents = read_json(index)
    places = contents.get("weight_map")
    is_index = isinstance(places, dict) and isinstance(contents.get("metadata"), dict)
    if not is_index or not places:
        raise InputError(f"{index} is not an index of weights. {_WAY_OUT}")
    for name in places.values():
        if not isinstance(name, str) or Path(name).name != name:
            raise InputError(f"{index} lists {name!r}, which is no file beside it. {_WAY_OUT}")
    shards = [index.with_name(name) for name in sorted(set(places.values()))]
    for shard in shards:
        if not shard.is_file():
            raise InputError(f"{shard} is missing, and {index.name} lists it. {_WAY_OUT}")
    return shards


def _shapes_in(path: Path) -> Shapes:
    """Return the shapes of a file's tensors without reading them, if the file has all its bytes."""
    start = _first_bytes(path)
    if start.startswith(_LFS_POINTER):
        raise InputError(
            f"{path} is a Git LFS pointer, not the weights. Run git lfs pull in its repository."
        )
    if path.suffix == ".safetensors":
        _require_safetensors(path, verify=False)
        with safe_open(path, "np") as file:
            return {name: tuple(file.get_slice(name).get_shape()) for name in file.offset_keys()}
    try:
        if start.startswith(_ZIP):  # its directory is at its end, so a cut file does not open
            tensors = torch.load(path, "cpu", weights_only=True, mmap=True)
        else:
            tensors = _unread_tensors(path)
        return {name: tuple(t.shape) for name, t in tensors.items() if torch.is_tensor(t)}
    except Exception as error:  # of many kinds, from the zip reader and the unpickler
        # torch's own message would advise turning `weights_only` off.
        raise InputError(
            f"{path} is damaged, or holds more than weights ({type(error).__name__}). {_WAY_OUT}"
        ) from error


def _require_safetensors(path: Path, *, verify: bool) -> None:
    try:
        read_metadata(path, verify=verify)  # the header has to account for each byte of the file
    except DamagedFile as error:
        raise InputError(f"{error}. {_WAY_OUT}") from error


def _unread_tensors(path: Path) -> Any:
    """Return the tensors of a file in torch's old format, with no values and so in no memory.

    That format cannot be mapped. It describes the tensors first, and then has each storage's
    length and bytes.
    """
    with path.open("rb") as file, torch.serialization.skip_data():
        tensors = torch.load(file, "cpu", weights_only=True)
        described = file.tell()
    storages = [t.untyped_storage() for t in tensors.values() if torch.is_tensor(t)]
    sizes = {storage.data_ptr(): storage.nbytes() for storage in storages}  # tied ones count once
    if path.stat().st_size < described + sum(_LENGTH_BYTES + size for size in sizes.values()):
        raise EOFError
    return tensors


def _first_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(len(_LFS_POINTER))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the model.") from error


def _stamp(path: Path) -> tuple[int, int, int] | None:
    """Return what changes when a file is written or replaced, or None if it is gone."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns
