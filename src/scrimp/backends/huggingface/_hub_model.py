"""Finding a pretrained model's files, in a folder or on the hub. This does not import torch."""

import errno
import json
import os
import re
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar, Self

from scrimp.backends.huggingface._files import Files
from scrimp.backends.huggingface.families._registry import is_a_family
from scrimp.errors import InputError, ScrimpError
from scrimp.memory._sizes import MIB
from scrimp.utils._faults import system_fault
from scrimp.utils._hub import plain_downloads

_WEIGHT_FILES = "model.safetensors", "pytorch_model.bin"  # in the order that transformers tries
_HUB_NAME = re.compile(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?", re.ASCII)
_LARGEST_FILE = 128 * MIB  # of the small files, which are read whole
_LONGEST_REASON = 200  # characters of another library's error that a message repeats


@dataclass(frozen=True)
class HubModel:
    """A Hugging Face model of any kind, whose small files are in `folder`."""

    small_files: ClassVar[tuple[str, ...]] = ("config.json",)
    config_names: ClassVar[tuple[str, ...]] = ("config.json",)

    folder: Path
    config: dict[str, Any]
    hub_name: str | None = None

    @classmethod
    def find(cls, name: str | os.PathLike[str]) -> Self:
        """Open a folder, or else fetch all but the weights of the hub's model of this name."""
        path = Path(name)
        may_be_on_hub = not path.exists() and _HUB_NAME.fullmatch(os.fspath(name)) is not None
        present = [each for each in cls.config_names if (path / each).is_file()]
        if not present and not may_be_on_hub:
            raise _not_a_model(path, "it has neither config.toml nor config.json")
        user = "A Hugging Face model"
        if may_be_on_hub:  # or it is a run's name, mistyped
            user = f"There is no folder {name}, and a model from the Hugging Face hub"
        require_package("transformers", user)
        hub_name = None
        if may_be_on_hub:
            hub_name = os.fspath(name)
            path = _downloaded(hub_name, cls.small_files)
        config_name, *_ = present or cls.config_names
        found = cls(path, read_json(path / config_name), hub_name)
        found._check()
        return found

    def __str__(self) -> str:
        return self.hub_name or str(self.folder)

    def files(self) -> Files:
        paths = (self.folder / name for name in self.small_files)
        return {path.name: _read(path) for path in paths if path.is_file()}

    def weight_files(self) -> list[Path]:
        """Return the files of weights, and download them first if they are on the hub."""
        for whole in _WEIGHT_FILES:
            if self._fetch([whole]):
                return [self.folder / whole]
            index = f"{whole}.index.json"
            if self._fetch([index]):
                return self._shards(self.folder / index)
        raise InputError(f"{self} has no model.safetensors or pytorch_model.bin. Restore one.")

    def _shards(self, index: Path) -> list[Path]:
        """Return the files that transformers will read. The folder may have older ones too."""
        places = read_json(index).get("weight_map")
        names = sorted(set(map(str, places.values()))) if isinstance(places, dict) else []
        if not names or any(Path(name).name != name for name in names):
            raise InputError(f"{index} does not list files of its own folder. Restore it.")
        shards = [self.folder / name for name in names]
        if not self._fetch(names):
            missing = next(shard for shard in shards if not shard.is_file())
            raise InputError(f"{missing} is missing, and {index.name} lists it. Restore it.")
        return shards

    def _fetch(self, names: list[str]) -> bool:
        """Download those of these files that are not here yet. Return whether all are here now."""
        missing = [name for name in names if not (self.folder / name).is_file()]
        if missing and self.hub_name:
            _downloaded(self.hub_name, missing, revision=self.folder.name)
        return all((self.folder / name).is_file() for name in missing)

    def _check(self) -> None:
        """Raise `InputError` for a model that this kind cannot take."""


def is_encoder_decoder(name: str | os.PathLike[str]) -> bool:
    config = HubModel.find(name).config
    return is_a_family(config) or bool(config.get("is_encoder_decoder"))


def require_package(name: str, user: str) -> None:
    top_level = name.partition(".")[0]  # without it, looking for its modules would raise
    if not find_spec(top_level) or not find_spec(name):
        raise InputError(f"{user} needs the {name} package. Install scrimp's hf extra: scrimp[hf]")


def read_json(path: Path) -> dict[str, Any]:
    try:
        found = json.loads(_read(path))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON ({error}). Restore it.") from None
    if not isinstance(found, dict):
        raise InputError(f"{path} is not a JSON object. Restore it.")
    return found


def _read(path: Path) -> bytes:
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise InputError(f"{path} is above the limit of {_LARGEST_FILE // MIB} MiB.")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the model.") from error


def _downloaded(name: str, patterns: Any, revision: str | None = None) -> Path:
    from huggingface_hub import constants, snapshot_download
    from tqdm import tqdm

    class Silent(tqdm):  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"disable": True})

    bars = None if revision else Silent  # only weights take long
    try:
        with plain_downloads():
            folder = snapshot_download(
                name, revision=revision, allow_patterns=list(patterns), tqdm_class=bars
            )
        return Path(folder)
    except Exception as error:  # it has errors of many kinds, and those of its HTTP client
        fault = system_fault(error, errno.EACCES, errno.EPERM)
        if fault:
            raise ScrimpError(
                f"Could not write {name} to {constants.HF_HUB_CACHE}: {fault.strerror}. Check the "
                "free space and permissions there, or set HF_HOME to another folder."
            ) from error
        first_line = str(error).strip().partition("\n")[0]
        reason = f"{type(error).__name__}: {first_line[:_LONGEST_REASON]}"
        if revision:
            raise InputError(f"Could not download {name} ({reason}). Try again.") from error
        raise _not_a_model(Path(name), f"it does not exist, and the hub gave {reason}") from error


def _not_a_model(path: Path, reason: str) -> InputError:
    return InputError(
        f"{path} is not a run folder or a Hugging Face model: {reason}. Give the folder that was "
        "--out in scrimp train, a model's folder, or a name such as google-t5/t5-small."
    )
