"""A pretrained encoder-decoder's small files. This module does not import torch."""

from dataclasses import dataclass
from typing import Any, ClassVar

from scrimp.backends.huggingface._files import TOKENIZER_CONFIG, Files, as_json
from scrimp.backends.huggingface._hub_model import HubModel, read_json
from scrimp.backends.huggingface.families._family import Family
from scrimp.backends.huggingface.families._registry import family_of
from scrimp.errors import InputError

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


@dataclass(frozen=True)
class Pretrained(HubModel):
    """A Hugging Face encoder-decoder whose small files are in `folder`."""

    small_files: ClassVar[tuple[str, ...]] = SMALL_FILES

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

    def run_files(self) -> Files:
        """Return the small files as a run keeps them, beside weights in fp32."""
        dropped = "torch_dtype", "scrimp_files", MARK, PREFIX_KEY
        config = {key: value for key, value in self.config.items() if key not in dropped}
        return self.files() | {"config.json": as_json(config | {"dtype": "float32"})}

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
