"""Finding a pretrained model's files, in a folder or on the hub. This does not import torch."""

import errno
import json
import os
import re
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from scrimp.backends.huggingface._files import TOKENIZER_CONFIG, Files, as_json
from scrimp.backends.huggingface.families._family import Family
from scrimp.backends.huggingface.families._registry import family_of
from scrimp.errors import InputError, ScrimpError
from scrimp.memory._sizes import MIB
from scrimp.utils._faults import system_fault
from scrimp.utils._hub import plain_downloads

VOCABULARY_FILES = "tokenizer.json", "vocab.json", "spiece.model", "sentencepiece.bpe.model"
PREFIX_KEY = "scrimp_prefix"  # in the config.json of an export
MARK = "scrimp_direction"  # in the config.json of an export
# All that a model needs besides its weights. None of them holds code.
SMALL_FILES = (
    "config.json",
    "generation_config.json",
    TOKENIZER_CONFIG,
    "special_tokens_map.json",
    "added_tokens.json",
    "target_vocab.json",
    "merges.txt",
    "source.spm",
    "target.spm",
    *VOCABULARY_FILES,
)
_WEIGHT_FILES = "model.safetensors", "pytorch_model.bin"  # in the order that transformers tries
_HUB_NAME = re.compile(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?", re.ASCII)
_LARGEST_FILE = 128 * MIB  # of the small files, which are read whole
_LONGEST_REASON = 200  # characters of another library's error that a message repeats


@dataclass(frozen=True)
class Pretrained:
    """A Hugging Face encoder-decoder whose small files are in `folder`."""

    folder: Path
    config: dict[str, Any]  # config.json
    hub_name: str | None = None

    @staticmethod
    def find(name: str | os.PathLike[str]) -> "Pretrained":
        """Open a folder, or else fetch all but the weights of the hub's model of this name."""
        path = Path(name)
        may_be_on_hub = not path.exists() and _HUB_NAME.fullmatch(os.fspath(name)) is not None
        if not (path / "config.json").is_file() and not may_be_on_hub:
            raise _not_a_model(path, "it has neither config.toml nor config.json")
        for package in "transformers", "langcodes":
            require_package(package, "A Hugging Face model")
        hub_name = None
        if may_be_on_hub:
            hub_name = os.fspath(name)
            path = _downloaded(hub_name, SMALL_FILES)
        found = Pretrained(path, read_json(path / "config.json"), hub_name)
        found._check()
        return found

    def __str__(self) -> str:
        return self.hub_name or str(self.folder)

    @property
    def family(self) -> Family:
        return family_of(self.config, self)

    @property
    def prefix(self) -> str | None:
        """The prefix of the run that this model was exported from."""
        prefix = self.config.get(PREFIX_KEY)
        return str(prefix) if prefix else None

    @property
    def positions(self) -> int | None:
        """The most tokens in a sentence, or None if positions are relative."""
        return self.family.positions(self.config)

    def shape(self) -> dict[str, Any]:
        """Return the values that scrimp's flags for a model's shape have in this model."""
        keys = self.family.size_keys
        encoder_layers = self.config.get(keys.encoder_layers)
        return {
            "arch": "transformer",
            "tokens": self.family.subword_kind,
            "vocab_size": self.config.get("vocab_size"),
            "n_enc_layers": encoder_layers,
            "n_dec_layers": self.config.get(keys.decoder_layers) or encoder_layers,
            "dim": self.config.get("d_model"),
            "ffn": self.config.get(keys.ffn),
            "heads": self.config.get(keys.heads),
        }

    def files(self) -> Files:
        paths = (self.folder / name for name in SMALL_FILES)
        return {path.name: _read(path) for path in paths if path.is_file()}

    def run_files(self) -> Files:
        """Return the small files as a run keeps them, beside weights in fp32."""
        dropped = "torch_dtype", "scrimp_files", MARK, PREFIX_KEY
        config = {key: value for key, value in self.config.items() if key not in dropped}
        return self.files() | {"config.json": as_json(config | {"dtype": "float32"})}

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
        family = self.family  # which refuses a model of any other
        tokenizer = self.folder / TOKENIZER_CONFIG
        tokenizer_config = read_json(tokenizer) if tokenizer.exists() else {}
        if "auto_map" in self.config or "auto_map" in tokenizer_config:
            raise InputError(f"{self} has code of its own, which scrimp never runs. Give another.")
        if self.config.get("quantization_config"):
            raise InputError(f"{self} is quantized. Give the model that it was made from.")
        for key in "max_position_embeddings", family.dropout_key:
            if type(self.config.get(key, 0)) not in (int, float):
                raise InputError(f"{key} in {self.folder / 'config.json'} must be a number.")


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
