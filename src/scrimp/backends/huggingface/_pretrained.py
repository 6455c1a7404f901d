"""Finding a pretrained model's files, in a folder or on the hub. This does not import torch."""

import errno
import json
import os
import re
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from scrimp.errors import InputError, ScrimpError
from scrimp.memory._sizes import MIB
from scrimp.utils._faults import system_fault
from scrimp.utils._hub import plain_downloads

VOCABULARY_FILES = "tokenizer.json", "vocab.json", "spiece.model", "sentencepiece.bpe.model"
PREFIX_KEY = "scrimp_prefix"  # in the config.json of an export
MARK = "scrimp_direction"  # in the config.json of an export
# All that a model needs besides its weights. None of them holds code.
SMALL_FILES = (
    *("config.json", "generation_config.json", "tokenizer_config.json", "special_tokens_map.json"),
    *("added_tokens.json", "target_vocab.json", "merges.txt", "source.spm", "target.spm"),
    *VOCABULARY_FILES,
)
_WEIGHT_FILES = "model.safetensors", "pytorch_model.bin"  # in the order that transformers tries
_TOKENS = {"marian": "unigram", "m2m_100": "bpe", "mbart": "unigram", "bart": "bpe"}
_TOKENS |= {"t5": "unigram", "mt5": "unigram"}
_HUB_NAME = re.compile(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?", re.ASCII)
_LARGEST_FILE = 128 * MIB

Files = dict[str, bytes]  # the small files, by name


@dataclass(frozen=True)
class Pretrained:
    """A Hugging Face encoder-decoder whose small files are in `folder`."""

    folder: Path
    config: dict[str, Any]  # config.json
    hub_name: str | None = None

    @staticmethod
    def find(name: str | os.PathLike[str]) -> "Pretrained":
        """Open a folder, or else fetch all but the weights of the hub's model of this name."""
        path, is_name = Path(name), _HUB_NAME.fullmatch(os.fspath(name))
        if not (path / "config.json").is_file() and (path.exists() or not is_name):
            raise _not_a_model(path, "it has neither config.toml nor config.json")
        for package in "transformers", "langcodes":
            require_package(package, "A Hugging Face model")
        hub_name = None if path.exists() else os.fspath(name)
        if hub_name:
            path = _downloaded(hub_name, SMALL_FILES)
        found = Pretrained(path, read_json(path / "config.json"), hub_name)
        found._check()
        return found

    def __str__(self) -> str:
        return self.hub_name or str(self.folder)

    @property
    def is_t5(self) -> bool:
        return self.config["model_type"] in ("t5", "mt5")

    @property
    def prefix(self) -> str | None:
        """The prefix of the run that this model was exported from."""
        return str(self.config.get(PREFIX_KEY) or "") or None

    @property
    def positions(self) -> int | None:
        """The most tokens in a sentence, or None if positions are relative."""
        return None if self.is_t5 else int(self.config.get("max_position_embeddings", 1024))

    def shape(self) -> dict[str, Any]:
        """Return the values that scrimp's flags for a model's shape have in this model."""
        keys = "encoder_layers decoder_layers encoder_ffn_dim encoder_attention_heads"
        keys = "num_layers num_decoder_layers d_ff num_heads" if self.is_t5 else keys
        encoder, decoder, ffn, heads = map(self.config.get, keys.split())
        return {
            "arch": "transformer",
            "tokens": _TOKENS[self.config["model_type"]],
            "vocab_size": self.config.get("vocab_size"),
            "n_enc_layers": encoder,
            "n_dec_layers": decoder or encoder,
            "dim": self.config.get("d_model"),
            "ffn": ffn,
            "heads": heads,
        }

    @property
    def dropout_key(self) -> str:
        return "dropout_rate" if self.is_t5 else "dropout"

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
            if self._fetch([index := f"{whole}.index.json"]):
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
        if (kind := self.config.get("model_type")) not in list(_TOKENS):
            raise InputError(
                f"{self} is a model of the type {kind!r}. The commands take Marian, M2M100, NLLB, "
                "mBART, BART, T5 and mT5. Train any other with scrimp.TrainStep."
            )
        tokenizer = self.folder / "tokenizer_config.json"
        if any(
            "auto_map" in c
            for c in (self.config, (tokenizer.exists() and read_json(tokenizer)) or {})
        ):
            raise InputError(f"{self} has code of its own, which scrimp never runs. Give another.")
        if self.config.get("quantization_config"):
            raise InputError(f"{self} is quantized. Give the model that it was made from.")
        for key in "max_position_embeddings", self.dropout_key:
            if type(self.config.get(key, 0)) not in (int, float):
                raise InputError(f"{key} in {self.folder / 'config.json'} must be a number.")


def require_package(name: str, user: str) -> None:
    if not find_spec(name.partition(".")[0]) or not find_spec(name):
        raise InputError(f"{user} needs the {name} package. Install scrimp's hf extra: scrimp[hf]")


def read_json(path: Path) -> dict[str, Any]:
    try:
        found = json.loads(_read(path))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON ({error}). Restore it.") from None
    if not isinstance(found, dict):
        raise InputError(f"{path} is not a JSON object. Restore it.")
    return found


def as_json(value: Any, indent: int | None = 2) -> bytes:
    return json.dumps(value, ensure_ascii=False, indent=indent).encode()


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
        if fault := system_fault(error, errno.EACCES, errno.EPERM):
            raise ScrimpError(
                f"Could not write {name} to {constants.HF_HUB_CACHE}: {fault.strerror}. Check the "
                "free space and permissions there, or set HF_HOME to another folder."
            ) from error
        reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
        if revision:
            raise InputError(f"Could not download {name} ({reason}). Try again.") from error
        raise _not_a_model(Path(name), f"it does not exist, and the hub gave {reason}") from error


def _not_a_model(path: Path, reason: str) -> InputError:
    return InputError(
        f"{path} is not a run folder or a Hugging Face model: {reason}. Give the folder that was "
        "--out in scrimp train, a model's folder, or a name such as google-t5/t5-small."
    )
