"""Every setting of a training run: the one source for flags, TOML keys and library fields."""

import codecs
import math
import os
import re
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, get_args, get_origin

from scrimp.data._batches import BatchSize
from scrimp.errors import InputError
from scrimp.memory._sizes import check_size
from scrimp.optim._kinds import Kind
from scrimp.optim._loss_weight import LossWeight
from scrimp.text._sources import FileName
from scrimp.translation.config._naming import column_names, flag, parallel_text
from scrimp.translation.config._objectives import WEIGHT_SETTINGS, Objectives
from scrimp.translation.config._shape import model_spec, sizes, sparse_embeddings, ties

FILE_LISTS = ("train", "valid", "mono")
FILES = ("out", "init", "vocab", "pretrained_emb")
_DEFAULT_EPOCHS = 10
_DEFAULT_BATCH_TOKENS = 2048
_MONO_BATCH_TOKENS = 512  # for each of four objectives or more
_MANY = 2**40
_MOST_FILES = 10_000
# A tiny model is for a small corpus, which it goes through many times and would learn by heart.
_USUAL = {"dropout": 0.1, "weight_decay": 0.01, "cooldown": 0.3}
_TINY = {"dropout": 0.15, "weight_decay": 0.2, "cooldown": 0.5}


class _Default(float):
    """A number that was not given, so that the preset may choose another."""


def _setting(group: str, default: Any, text: str, low: float = 1, high: float = _MANY) -> Any:
    """A field with its help. If it holds a number, that lies from `low` to `high`."""
    return field(default=default, metadata={"group": group, "help": text, "range": (low, high)})


def _regulariser(group: str, name: str, text: str, high: float) -> Any:
    text += f" {_TINY[name]} for a tiny Transformer with no --mono."
    return _setting(group, _Default(_USUAL[name]), text, 0, high)


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """The settings of `scrimp train`, named as its flags. None stands for "not given"."""

    # fmt: off
    train: Sequence[FileName] = _setting("Files", (), "Sources and targets in pairs, or tables.")
    valid: Sequence[FileName] = _setting("Files", (), "Held-out text, given in the same way.")
    mono: Sequence[FileName] = _setting("Files", (), "Text with no pairs, as en:FILE fr:FILE.")
    out: FileName | None = _setting("Files", None, "The run folder. A run in it is resumed.")
    init: FileName | None = _setting(
        "Files", None, "A run whose weights, shape and vocabulary this one starts from.")
    tensorboard: bool = _setting("Files", False, "Also log for TensorBoard, in the run folder.")
    encoding: str = _setting("Files", "utf-8", "Of text files that have no byte order mark.")
    columns: str | Sequence[str | int] | None = _setting(
        "Files", None, "The source's and the target's in a table, as en,fr or 2,4.")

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
    dropout: float = _regulariser("Model", "dropout", "On embeddings and layers' outputs.", 0.99)

    tokens: Literal["bpe", "unigram", "word", "char"] = _setting("Text", "bpe", "Kind of pieces.")
    vocab_size: int = _setting("Text", 8000, "Most pieces, for all languages together.", 5, 2**22)
    vocab: FileName | None = _setting("Text", None, "A SentencePiece model to use, not learn.")
    max_len: int = _setting("Text", 256, "Training pairs with more tokens are left out.", 1, 2**16)

    batch_tokens: int | None = _setting(
        "Update", None, "Target tokens in each objective's batch. "
        f"By default {_DEFAULT_BATCH_TOKENS}, or {_MONO_BATCH_TOKENS} with --mono.")
    batch_sentences: int | None = _setting("Update", None, "Sentences in each batch, instead.")
    lr: float | None = _setting("Update", None, "Peak learning rate. By default 0.5 / dim.", 0)
    warmup: int = _setting("Update", 500, "Updates to the peak rate; 0 keeps it constant.", 0)
    cooldown: float = _regulariser(
        "Update", "cooldown", "Last share of --steps or --epochs, in which the rate falls to 0.", 1)
    label_smoothing: float = _setting("Update", 0.1, "Share spread over all pieces.", 0, 1)
    clip_norm: float = _setting("Update", 1.0, "Largest gradient norm; 0 turns clipping off.", 0)
    weight_decay: float = _regulariser("Update", "weight_decay", "AdamW's, on all weights.", _MANY)
    average: int = _setting(
        "Update", 0, "The model is a moving average over about so many updates; 0 is none.", 0)
    optimizer: Kind = _setting(
        "Update", "adamw", "The last two keep less state, and learn another model.")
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

    share_enc: int | None = _setting(
        "Sharing", None, "The last N encoder layers serve all languages. By default all do.", 0)
    share_dec: int | None = _setting(
        "Sharing", None, "The first N decoder layers serve all languages. By default all do.", 0)
    share_lang_emb: bool | None = _setting("Sharing", None, "One input table for all languages.")
    share_encdec_emb: bool | None = _setting(
        "Sharing", None, "One input table for the encoder and the decoder.")
    share_decpro_emb: bool | None = _setting(
        "Sharing", None, "The decoder's input table is its output projection.")
    share_output_emb: bool | None = _setting(
        "Sharing", None, "One output projection for all languages.")
    sparse_emb: bool = _setting(
        "Sharing", False, "Split untied input tables between ranks; update touched rows only.")

    para_directions: str | None = _setting(
        "Objectives", None, "Such as en-fr,fr-en. By default those of --train; with --mono, both.")
    mono_directions: str | None = _setting(
        "Objectives", None, "Languages to denoise, such as en,fr. By default all of --mono.")
    pivo_directions: str | None = _setting(
        "Objectives", None, "Back-translations, such as fr-en-fr. By default all possible.")
    lambda_xe_para: float | str | None = _setting(
        "Objectives", None, "Weight of the pairs: a number, or by update as 0:1,1000:0.1.")
    lambda_xe_mono: float | str | None = _setting("Objectives", None, "Weight of denoising.")
    lambda_xe_otfd: float | str | None = _setting("Objectives", None, "Weight of back-translation.")
    word_shuffle: float | None = _setting(
        "Objectives", None, "Noise: words move by less than this many places. By default 3.", 0)
    word_dropout: float | None = _setting(
        "Objectives", None, "Noise: share of words dropped. By default 0.1.", 0, 1)
    word_blank: float | None = _setting(
        "Objectives", None, "Noise: share of words hidden. By default 0.1.", 0, 1)
    word_swap: float | None = _setting(
        "Objectives", None, "Noise: share of batches put word by word into another language.", 0, 1)
    pretrained_emb: FileName | None = _setting(
        "Objectives", None, "A .vec file that the input tables start from.")
    pretrained_out: bool = _setting("Objectives", False, "Start the output projection from it.")
    # fmt: on

    def __post_init__(self) -> None:
        for name in FILE_LISTS:
            if (files := getattr(self, name)) is None or isinstance(files, str | os.PathLike):
                object.__setattr__(self, name, (files,) if files else ())
        for setting in fields(self):
            check_setting(setting.name, getattr(self, setting.name))
        if self.batch_tokens is not None and self.batch_sentences is not None:
            raise InputError("--batch-tokens and --batch-sentences both set the batch. Give one.")
        spec = model_spec(self, self.vocab_size)
        ties_known = not self.init or self.share_encdec_emb is not None
        if self.sparse_emb and ties_known and not sparse_embeddings(self, spec, batch_size(self)):
            raise InputError(
                "--sparse-emb needs a table that is not the output projection, whose gradient is "
                "dense. Add --no-share-encdec-emb or --no-share-decpro-emb, or drop --sparse-emb."
            )
        if self.pretrained_out and not self.pretrained_emb:
            raise InputError("--pretrained-out needs the vectors. Add --pretrained-emb FILE.")
        if self.init and (self.vocab or self.pretrained_emb):
            other = "--vocab" if self.vocab else "--pretrained-emb"
            raise InputError(f"--init brings its own vocabulary and tables. Drop {other}.")
        parallel_text(self, "valid")


_FIELDS = {setting.name: setting for setting in fields(TrainConfig)}


def check_setting(name: str, value: object) -> None:
    """Refuse a value that the setting could not have, whatever the others are."""
    setting = _FIELDS[name]
    if value is None and setting.default is None:
        return
    if name == "columns":
        column_names(value)
    elif name in WEIGHT_SETTINGS:
        try:
            LossWeight.parse(str(value))
        except ValueError:
            raise InputError(
                f"{flag(name)} must be a weight of 0 or more, or rising updates with their "
                f"weights, as in 0:1,1000:0.1,3000:0, but got {value!r}."
            ) from None
    elif expected := _unmet(setting.type, value, *setting.metadata["range"]):
        raise InputError(f"{flag(name)} must be {expected}, but got {reprlib.repr(value)}.")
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
        names = value if isinstance(value, list | tuple) else [value]
        fine = all(isinstance(name, str | os.PathLike) and "\0" not in str(name) for name in names)
        return (
            None if fine and len(names) <= _MOST_FILES else f"a list of up to {_MOST_FILES} files"
        )
    if bool in kinds:
        return None if isinstance(value, bool) else "true or false"
    if str in kinds:
        allowed = (str, int) if int in kinds else (str, os.PathLike)
        return None if isinstance(value, allowed) and "\0" not in str(value) else "text"
    number, name = (int | float, "a number") if float in kinds else (int, "a whole number")
    if isinstance(value, number) and not isinstance(value, bool) and low <= value <= high:
        return None
    return f"{name} of {low} or more" if high == _MANY else f"{name} from {low} to {high}"


def resolved(config: TrainConfig) -> TrainConfig:
    """The same settings, with every default that follows from the others filled in."""
    filled: dict[str, Any] = {**sizes(config), **ties(config), **Objectives(config).defaults()}
    for name in WEIGHT_SETTINGS:
        if (weight := getattr(config, name)) is not None:
            filled[name] = str(LossWeight.parse(str(weight)))
    if config.preset == "tiny" and config.arch == "transformer" and not config.mono:
        filled |= {name: _TINY[name] for name in _left_to_the_preset(config)}
    if config.lr is None:
        filled["lr"] = 0.5 / filled["dim"]
    if config.batch_sentences is None:
        filled["batch_tokens"] = batch_size(config).count
    if (config.steps, config.epochs, config.minutes, config.patience) == (None,) * 4:
        filled["epochs"] = _DEFAULT_EPOCHS
    return replace(config, **filled)


def usual_defaults_in(saved: TrainConfig, config: TrainConfig) -> dict[str, float]:
    """Runs from before `tiny` had its own defaults go on with those that they began with."""
    names = _left_to_the_preset(config)
    return {name: _USUAL[name] for name in names if getattr(saved, name) == _USUAL[name]}


def _left_to_the_preset(config: TrainConfig) -> list[str]:
    return [name for name in _TINY if isinstance(getattr(config, name), _Default)]


def batch_size(config: TrainConfig) -> BatchSize:
    if config.batch_sentences is not None:
        return BatchSize(config.batch_sentences, "sentences")
    default = _MONO_BATCH_TOKENS if config.mono else _DEFAULT_BATCH_TOKENS
    return BatchSize(config.batch_tokens or default, "tokens")


def total_updates(config: TrainConfig, per_epoch: int) -> int | None:
    """The run's set length, if it has one."""
    total = min(config.steps or math.inf, (config.epochs or math.inf) * per_epoch)
    return None if total == math.inf else int(total)
