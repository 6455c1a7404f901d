"""Every setting of a training run: the one source for flags, TOML keys and library fields."""

import codecs
import math
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, get_args, get_origin

from scrimp.errors import InputError
from scrimp.memory._sizes import check_size
from scrimp.plan._planner import Limits
from scrimp.text._batches import BatchSize
from scrimp.text._parallel import ParallelText
from scrimp.translation._spec import Spec
from scrimp.translation.recurrent._spec import RecurrentSpec
from scrimp.translation.transformer._spec import TransformerSpec

FileName = str | os.PathLike[str]

FILE_LISTS = ("train", "valid")
FILES = ("out", "vocab")
PRESET_FIELDS = ("n_enc_layers", "n_dec_layers", "dim", "ffn", "heads")
_PRESETS = {
    "tiny": (4, 4, 128, 256, 4),
    "small": (3, 3, 256, 1024, 4),
    "base": (6, 6, 512, 2048, 8),
}
_DEFAULT_EPOCHS = 10
_DEFAULT_BATCH_TOKENS = 2048
_MANY = 2**40


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _setting(group: str, default: Any, text: str, low: float = 1, high: float = _MANY) -> Any:
    """A field with its help. If it holds a number, that lies from `low` to `high`."""
    return field(default=default, metadata={"group": group, "help": text, "range": (low, high)})


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """The settings of `scrimp train`, named as its flags. None stands for "not given"."""

    # fmt: off
    train: Sequence[FileName] = _setting("Files", (), "Source and target files, in pairs.")
    valid: Sequence[FileName] = _setting("Files", (), "Held-out source and target files, in pairs.")
    out: FileName | None = _setting("Files", None, "The run folder. A run in it is resumed.")
    encoding: str = _setting("Files", "utf-8", "Of text files that have no byte order mark.")

    memory: int | str | None = _setting(
        "Budget", None, "Such as 512MiB, 2GB or 50%. By default 80% of what is available.")
    device: str = _setting("Budget", "auto", "auto, cpu, cuda or cuda:N.")
    threads: int | None = _setting("Budget", None, "CPU threads. By default PyTorch's.", high=1024)

    preset: Literal["tiny", "small", "base"] = _setting("Model", "small", "Sets the sizes below.")
    arch: Literal["transformer", "lstm", "gru"] = _setting(
        "Model", "transformer", "lstm and gru use neither --ffn nor --heads.")
    n_enc_layers: int | None = _setting("Model", None, "Encoder layers.", high=1000)
    n_dec_layers: int | None = _setting("Model", None, "Decoder layers.", high=1000)
    dim: int | None = _setting("Model", None, "Width of embeddings and layers.", high=2**16)
    ffn: int | None = _setting("Model", None, "Width of the feed-forward blocks.", high=2**18)
    heads: int | None = _setting("Model", None, "Attention heads; divides --dim.", high=2**10)
    dropout: float = _setting("Model", 0.1, "On embeddings and on each layer's output.", 0, 0.99)

    tokens: Literal["bpe", "unigram", "word", "char"] = _setting("Text", "bpe", "Kind of pieces.")
    vocab_size: int = _setting("Text", 8000, "Most pieces, for both sides together.", 5, 2**22)
    vocab: FileName | None = _setting("Text", None, "A SentencePiece model to use, not learn.")
    max_len: int = _setting("Text", 256, "Training pairs with more tokens are left out.", 1, 2**16)

    batch_tokens: int | None = _setting(
        "Update", None, f"Target tokens in an update. By default {_DEFAULT_BATCH_TOKENS}.")
    batch_sentences: int | None = _setting("Update", None, "Sentences in an update, instead.")
    lr: float | None = _setting("Update", None, "Peak learning rate. By default 0.5 / dim.", 0)
    warmup: int = _setting("Update", 500, "Updates to the peak rate; 0 keeps it constant.", 0)
    cooldown: float = _setting(
        "Update", 0.3, "Last share of --steps or --epochs, in which the rate falls to 0.", 0, 1)
    label_smoothing: float = _setting("Update", 0.1, "Share spread over all pieces.", 0, 1)
    clip_norm: float = _setting("Update", 1.0, "Largest gradient norm; 0 turns clipping off.", 0)
    weight_decay: float = _setting("Update", 0.01, "AdamW's decay, on all weights.", 0)
    optimizer: Literal["adamw"] = _setting("Update", "adamw", "The optimizer.")
    precision: Literal["auto", "fp32", "bf16"] = _setting(
        "Update", "auto", "Of matrix products. auto is bf16 where the hardware has it.")
    seed: int = _setting("Update", 1, "Decides weights, batches and dropout.", 0, 2**63 - 1)

    steps: int | None = _setting("Length", None, "Stop after this many updates.")
    epochs: int | None = _setting(
        "Length", None, f"Stop after this many passes. {_DEFAULT_EPOCHS} if no limit is given.")
    minutes: float | None = _setting("Length", None, "Stop after this long, over all resumes.", 0)
    patience: int | None = _setting("Length", None, "Stop after this many validations in vain.")
    valid_every: int = _setting("Length", 500, "Updates between validations.")
    save_every: int = _setting("Length", 500, "Updates between checkpoints.")

    share_lang_emb: bool | None = _setting("Sharing", None, "One input table for all languages.")
    share_encdec_emb: bool | None = _setting(
        "Sharing", None, "One input table for the encoder and the decoder.")
    share_decpro_emb: bool | None = _setting(
        "Sharing", None, "The decoder's input table is its output projection.")
    share_output_emb: bool | None = _setting(
        "Sharing", None, "One output projection for all languages.")
    sparse_emb: bool = _setting(
        "Sharing", False, "Split untied input tables between ranks; update touched rows only.")
    # fmt: on

    def __post_init__(self) -> None:
        for name in ("train", "valid"):
            if getattr(self, name) is None:
                object.__setattr__(self, name, ())
        for setting in fields(self):
            check_setting(setting.name, getattr(self, setting.name))
        if self.batch_tokens is not None and self.batch_sentences is not None:
            raise InputError("--batch-tokens and --batch-sentences both set the batch. Give one.")
        sizes = _sizes(self)
        if self.arch == "transformer" and sizes["dim"] % sizes["heads"]:
            raise InputError(
                f"--dim {sizes['dim']} is not a multiple of --heads {sizes['heads']}. Change one."
            )
        if not sparse_tables(self, model_spec(self, self.vocab_size)) and self.sparse_emb:
            raise InputError(
                "--sparse-emb needs a table that is not the output projection, whose gradient is "
                "dense. Add --no-share-encdec-emb or --no-share-decpro-emb, or drop --sparse-emb."
            )
        parallel_text(self, "train")
        parallel_text(self, "valid")


_FIELDS = {setting.name: setting for setting in fields(TrainConfig)}


def check_setting(name: str, value: object) -> None:
    """Refuse a value that the setting could not have, whatever the others are."""
    setting = _FIELDS[name]
    if value is None and setting.default is None:
        return
    if expected := _unmet(setting.type, value, *setting.metadata["range"]):
        raise InputError(f"{flag(name)} must be {expected}, but got {value!r}.")
    if name == "memory" and isinstance(value, int | str):
        check_size(value)
    elif name == "device" and not re.fullmatch(r"auto|cpu|cuda(:\d{1,2})?", str(value)):
        raise InputError(f"--device must be auto, cpu, cuda or cuda:N, but got {value!r}.")
    elif name == "encoding":
        try:
            codecs.getincrementaldecoder(str(value))
            "".encode(str(value))
        except (LookupError, ValueError):
            raise InputError(
                f"--encoding {value!r} is not known. Try utf-8, utf-16, cp1252 or latin-1."
            ) from None


def _unmet(hint: Any, value: object, low: float, high: float) -> str | None:
    """What `value` should have been, if it is not a `hint` within the range."""
    kinds = get_args(hint) or (hint,)
    if get_origin(hint) is Literal:
        return None if value in kinds else "one of " + ", ".join(kinds)
    if get_origin(hint) is Sequence:
        names = isinstance(value, list | tuple) and all(
            isinstance(name, str | os.PathLike) for name in value
        )
        return None if names else "a list of files"
    if bool in kinds:
        return None if isinstance(value, bool) else "true or false"
    if str in kinds:
        allowed = (str, int) if int in kinds else (str, os.PathLike)
        return None if isinstance(value, allowed) else "text"
    number, name = (int | float, "a number") if float in kinds else (int, "a whole number")
    if isinstance(value, number) and not isinstance(value, bool) and low <= value <= high:
        return None
    return f"{name} of {low} or more" if high == _MANY else f"{name} from {low} to {high}"


def resolved(config: TrainConfig) -> TrainConfig:
    """The same settings, with every default that follows from the others filled in."""
    sizes = _sizes(config)
    filled: dict[str, Any] = {**sizes, **_ties(config)}
    if config.lr is None:
        filled["lr"] = 0.5 / sizes["dim"]
    if config.batch_tokens is None and config.batch_sentences is None:
        filled["batch_tokens"] = _DEFAULT_BATCH_TOKENS
    if (config.steps, config.epochs, config.minutes, config.patience) == (None,) * 4:
        filled["epochs"] = _DEFAULT_EPOCHS
    return replace(config, **filled)


def parallel_text(config: TrainConfig, name: Literal["train", "valid"]) -> ParallelText:
    return ParallelText.named(getattr(config, name), flag(name), config.encoding)


def batch_size(config: TrainConfig) -> BatchSize:
    if config.batch_sentences is not None:
        return BatchSize(config.batch_sentences, "sentences")
    return BatchSize(config.batch_tokens or _DEFAULT_BATCH_TOKENS, "tokens")


def total_updates(config: TrainConfig, per_epoch: int) -> int | None:
    """The run's set length, if it has one."""
    total = min(config.steps or math.inf, (config.epochs or math.inf) * per_epoch)
    return None if total == math.inf else int(total)


def model_spec(config: TrainConfig, vocab_size: int) -> Spec:
    sizes, ties = _sizes(config), _ties(config)
    common: dict[str, Any] = {
        "vocab_size": vocab_size,
        "dim": sizes["dim"],
        "encoder_layers": sizes["n_enc_layers"],
        "decoder_layers": sizes["n_dec_layers"],
        # The encoder and the decoder read different languages, so it takes both ties.
        "tie_source": ties["share_encdec_emb"] and ties["share_lang_emb"],
        "tie_output": ties["share_decpro_emb"],
    }
    if config.arch != "transformer":
        return RecurrentSpec(cell=config.arch, **common)
    positions = Limits.for_max_len(config.max_len).positions
    return TransformerSpec(ffn=sizes["ffn"], heads=sizes["heads"], positions=positions, **common)


def sparse_tables(config: TrainConfig, spec: Spec) -> dict[str, int]:
    """The tables on the sparse path, each with the most tokens that an update looks up in it."""
    size, longest = batch_size(config), Limits.for_max_len(config.max_len).trained
    lookups = Counter({spec.source_table: size.most_sentences * longest})
    lookups[spec.target_table] += size.most_targets(longest)
    del lookups[spec.output_table]
    return dict(lookups) if config.sparse_emb else {}


def _sizes(config: TrainConfig) -> dict[str, int]:
    preset = zip(PRESET_FIELDS, _PRESETS[config.preset], strict=True)
    return {name: getattr(config, name) or size for name, size in preset}


def _ties(config: TrainConfig) -> dict[str, bool]:
    """Everything is shared unless a flag, or what follows from one, says otherwise."""
    languages = config.share_lang_emb is not False
    output = languages if config.share_output_emb is None else config.share_output_emb
    projection = config.share_decpro_emb
    if projection is None:
        projection = output or not languages
    # A projection that is the decoder's input table is shared exactly when that table is.
    if projection and output != languages:
        conflict = (
            "--share-output-emb contradicts --no-share-lang-emb"
            if output
            else "--no-share-output-emb contradicts --share-lang-emb"
        )
        raise InputError(
            f"{conflict} while the projection is the decoder's input table (--share-decpro-emb). "
            "Pass --no-share-decpro-emb, or drop one of them."
        )
    return {
        "share_lang_emb": languages,
        "share_encdec_emb": config.share_encdec_emb is not False,
        "share_decpro_emb": projection,
        "share_output_emb": output,
    }
