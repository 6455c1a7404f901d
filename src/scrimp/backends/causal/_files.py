"""A causal language model's files, in a folder or on the hub. This does not import torch."""

import json
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from scrimp.backends.huggingface._files import TOKENIZER_CONFIG, Files, as_json
from scrimp.backends.huggingface._hub_model import HubModel, read_json
from scrimp.errors import InputError
from scrimp.settings._config import LONGEST

CONFIG = "config.json"
# A run with an adapter keeps the config under this name. Under its own, transformers would take
# the adapter for the model's weights, and fill all that it lacks with noise.
BASE_CONFIG = "base_config.json"
GENERATION_CONFIG = "generation_config.json"
MARK = "scrimp_chat"  # in the config of an export: how its run words a prompt
_TEMPLATE = "chat_template.jinja"
VOCABULARY_FILES = "tokenizer.json", "tokenizer.model", "vocab.json"
SMALL_FILES = (
    CONFIG,
    BASE_CONFIG,
    GENERATION_CONFIG,
    TOKENIZER_CONFIG,
    _TEMPLATE,
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    *VOCABULARY_FILES,
)
_POSITION_KEYS = "max_position_embeddings", "n_positions", "max_seq_len", "context_length"
_WIDTH_KEYS = "hidden_size", "n_embd", "d_model", "n_embed"
_USUAL_WIDTH = 2048
# Any training changes every tensor, so a few samples of each file tell two models apart.
_SAMPLES = 256
_SAMPLE_BYTES = 4096


@dataclass(frozen=True)
class CausalFiles(HubModel):
    """A causal language model whose small files are in `folder`."""

    small_files: ClassVar[tuple[str, ...]] = SMALL_FILES
    config_names: ClassVar[tuple[str, ...]] = CONFIG, BASE_CONFIG

    @property
    def has_adapter(self) -> bool:
        """Whether this is a run whose weights are only an adapter for another model."""
        return (self.folder / BASE_CONFIG).is_file()

    @property
    def width(self) -> int:
        return _size(self.config, _WIDTH_KEYS) or _USUAL_WIDTH

    @property
    def wording(self) -> dict[str, Any]:
        """The settings of the run that this model was exported from, if it was."""
        found = self.config.get(MARK)
        if not isinstance(found, dict):
            return {}
        return {name: found[name] for name in ("prompt", "system", "template") if name in found}

    def has_template(self) -> bool:
        if (self.folder / _TEMPLATE).is_file():
            return True
        settings = self.folder / TOKENIZER_CONFIG
        return settings.is_file() and bool(read_json(settings).get("chat_template"))

    def run_files(self) -> Files:
        """Return the small files, with a config for weights in fp32."""
        dropped = "torch_dtype", "scrimp_files", "auto_map", MARK
        config = {key: value for key, value in self.config.items() if key not in dropped}
        files = self.files()
        files.pop(BASE_CONFIG, None)
        return files | {CONFIG: as_json(config | {"dtype": "float32"})}

    def fingerprint(self) -> list[str]:
        """Return what tells these weights from any others, without reading them all."""
        return [_sampled(path) for path in self.weight_files()]

    def _check(self) -> None:
        # A config may name remote code for a model that transformers has since taken in. That
        # code is never run, and a model that needs it is refused when it is built.
        if self.config.get("quantization_config"):
            raise InputError(f"{self} is quantized. Give the model that it was made from.")


def kept_by_a_run(files: Files, *, has_adapter: bool) -> Files:
    if not has_adapter:
        return files
    return {BASE_CONFIG if name == CONFIG else name: data for name, data in files.items()}


def positions_of(config: dict[str, Any]) -> int:
    """Return the most tokens that a model takes. One that has no positions takes any number."""
    return min(_size(config, _POSITION_KEYS) or LONGEST, LONGEST)


def end_ids(files: Files) -> list[int]:
    """Return the tokens that the model's makers say end an answer."""
    found = []
    for name in GENERATION_CONFIG, CONFIG:
        stated = json.loads(files.get(name, "{}")).get("eos_token_id")
        found += stated if isinstance(stated, list) else [stated]
    return [each for each in found if type(each) is int]


def _size(config: dict[str, Any], keys: tuple[str, ...]) -> int | None:
    """A model that also takes images has these in a config of their own."""
    text = config.get("text_config")
    settings = config | text if isinstance(text, dict) else config
    sizes = (settings.get(key) for key in keys)
    return next((size for size in sizes if type(size) is int and size > 0), None)


def _sampled(path: Path) -> str:
    size = path.stat().st_size
    checksum = 0
    with path.open("rb") as file:
        for index in range(_SAMPLES):
            file.seek(size * index // _SAMPLES)
            checksum = zlib.crc32(file.read(_SAMPLE_BYTES), checksum)
    return f"{size}-{checksum:08x}"
