"""Every setting of a training run: the one source for flags, TOML keys and library fields."""

import codecs
import os
import re
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, get_args, get_origin

from scrimp.errors import InputError
from scrimp.memory._sizes import check_size
from scrimp.optim._kinds import Kind
from scrimp.optim._loss_weight import LossWeight
from scrimp.text._sources import FileName

FILE_LISTS = ("train", "valid", "mono")
FILES = ("out", "init", "vocab", "pretrained_emb")
WEIGHT_SETTINGS = ("lambda_xe_para", "lambda_xe_mono", "lambda_xe_otfd")
PRESET_FIELDS = ("n_enc_layers", "n_dec_layers", "dim", "ffn", "heads")
NO_SPARSE_EMBEDDING = (
    "--sparse-emb needs an embedding that is not the output projection, whose gradient is dense. "
    "Add --no-share-encdec-emb or --no-share-decpro-emb, or drop --sparse-emb."
)
_PRESETS = {
    "tiny": (4, 4, 128, 256, 4),
    "small": (3, 3, 256, 1024, 4),
    "base": (6, 6, 512, 2048, 8),
}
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


@dataclass(frozen=True, kw_only=True, eq=False)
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
        _check_sizes(self)
        ties_known = not self.init or self.share_encdec_emb is not None
        if all(ties(self).values()) and self.sparse_emb and ties_known:
            raise InputError(NO_SPARSE_EMBEDDING)
        if self.pretrained_out and not self.pretrained_emb:
            raise InputError("--pretrained-out needs the vectors. Add --pretrained-emb FILE.")
        if self.init and (self.vocab or self.pretrained_emb):
            other = "--vocab" if self.vocab else "--pretrained-emb"
            raise InputError(f"--init brings its own vocabulary and tables. Drop {other}.")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TrainConfig) and self._compared() == other._compared()

    def __hash__(self) -> int:
        return hash(self._compared())

    def _compared(self) -> tuple[object, ...]:
        """Return each value, and the values that the preset puts in place of defaults."""
        return *(getattr(self, name) for name in _FIELDS), *_preset_defaults(self).items()


_FIELDS = {setting.name: setting for setting in fields(TrainConfig)}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def column_names(given: object, counts: Sequence[int] = (0, 2)) -> tuple[str, ...]:
    """From `en,fr`, or from a list of names or numbers."""
    words = [given] if isinstance(given, str) else given or ()
    if isinstance(words, list | tuple) and all(type(word) in (str, int) for word in words):
        names = str(words[0]).split(",") if len(words) == 1 else words
        found = tuple(str(name).strip() for name in names)
        if len(found) in counts and all(found):
            return found
    raise InputError(
        "--columns must be the source's column and the target's, by name or by number from 1, "
        f"as in en,fr or 2,4, but got {given!r}."
    )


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


def sizes(config: TrainConfig) -> dict[str, int]:
    preset = zip(PRESET_FIELDS, _PRESETS[config.preset], strict=True)
    return {name: getattr(config, name) or size for name, size in preset}


def ties(config: TrainConfig) -> dict[str, bool]:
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


def _check_sizes(config: TrainConfig) -> None:
    size = sizes(config)
    for side, shared in (("enc", config.share_enc), ("dec", config.share_dec)):
        if (shared or 0) > (layers := size[f"n_{side}_layers"]):
            raise InputError(
                f"--share-{side} {shared} is more than the {layers} layers of --n-{side}-layers. "
                f"Share {layers} at most."
            )
    if config.arch == "transformer" and size["dim"] % size["heads"]:
        raise InputError(
            f"--dim {size['dim']} is not a multiple of --heads {size['heads']}. Change one."
        )


def implied_settings(config: TrainConfig) -> dict[str, Any]:
    """Return the defaults that follow from other settings, and loss weights in normal form."""
    filled: dict[str, Any] = {**sizes(config), **ties(config), **_preset_defaults(config)}
    for name in WEIGHT_SETTINGS:
        if (weight := getattr(config, name)) is not None:
            filled[name] = str(LossWeight.parse(str(weight)))
    if config.lr is None:
        filled["lr"] = 0.5 / filled["dim"]
    if config.batch_sentences is None and config.batch_tokens is None:
        filled["batch_tokens"] = _MONO_BATCH_TOKENS if config.mono else _DEFAULT_BATCH_TOKENS
    if (config.steps, config.epochs, config.minutes, config.patience) == (None,) * 4:
        filled["epochs"] = _DEFAULT_EPOCHS
    return filled


def _preset_defaults(config: TrainConfig) -> dict[str, float]:
    is_tiny = config.preset == "tiny" and config.arch == "transformer" and not config.mono
    return {name: _TINY[name] for name in _left_to_the_preset(config) if is_tiny}


def usual_defaults_in(saved: TrainConfig, config: TrainConfig) -> dict[str, float]:
    """Runs from before `tiny` had its own defaults go on with those that they began with."""
    names = _left_to_the_preset(config)
    return {name: _USUAL[name] for name in names if getattr(saved, name) == _USUAL[name]}


def _left_to_the_preset(config: TrainConfig) -> list[str]:
    return [name for name in _TINY if isinstance(getattr(config, name), _Default)]
