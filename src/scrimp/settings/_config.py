"""The settings of a training run. Flags, TOML keys and library fields all come from here."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from scrimp.errors import InputError
from scrimp.optim._kinds import Kind
from scrimp.optim._loss_weight import LossWeight
from scrimp.runs._record import flag
from scrimp.settings._values import MANY, WEIGHT_SETTINGS, check_value
from scrimp.text._sources import FileName

Arch = Literal["transformer", "lstm", "gru"]

FILE_LISTS = ("train", "valid", "mono")
FILES = ("out", "init", "vocab", "pretrained_emb")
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
LONGEST = 2**24  # tokens in an example
_DEFAULT_EPOCHS = 10
_DEFAULT_BATCH_TOKENS = 2048
_MONO_BATCH_TOKENS = 512  # smaller, because an update has four or more objectives
# The defaults that a preset or a starting model may replace, so their fields start as None.
USUAL: dict[str, Any] = {
    "preset": "small",
    "arch": "transformer",
    "dropout": 0.1,
    "tokens": "bpe",
    "vocab_size": 8000,
    "max_len": 256,
    "warmup": 500,
    "cooldown": 0.3,
    "label_smoothing": 0.1,
    "weight_decay": 0.01,
    "valid_every": 500,
}
# A tiny model makes many passes over a small corpus, so it needs more regularisation.
TINY = {"dropout": 0.15, "weight_decay": 0.2, "cooldown": 0.5}


def _setting(group: str, default: Any, text: str, low: float = 1, high: float = MANY) -> Any:
    """Return a dataclass field with help text. A numeric value must be from `low` to `high`."""
    return field(default=default, metadata={"group": group, "help": text, "range": (low, high)})


def _regulariser(group: str, name: str, text: str, high: float) -> Any:
    """Return a field whose default is different for the tiny preset."""
    text += f" The default is {TINY[name]} for a tiny Transformer without --mono."
    return _setting(group, None, text, 0, high)


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """The settings of a training run, to pass to `scrimp.train`.

    The fields are the flags of `scrimp train`, with underscores for hyphens: `max_len` is
    `--max-len`. docs/flags.md gives the meaning and default of each. All are keyword-only, and None
    means "not given". A config is immutable, and creating it opens no file.

    Raises:
        InputError: A value has the wrong type or is out of range, or two settings conflict.
    """

    # fmt: off
    train: Sequence[FileName] = _setting(
        "Files", (), "Conversations, or pairs of source and target files, or tabular files.")
    valid: Sequence[FileName] = _setting("Files", (), "Validation text, in the form of --train.")
    mono: Sequence[FileName] = _setting("Files", (), "Monolingual text, as en:FILE fr:FILE.")
    out: FileName | None = _setting("Files", None, "The run folder. A run in it is resumed.")
    init: FileName | None = _setting(
        "Files", None, "Start from this run, Hugging Face folder or model on the hub.")
    holdout: int | None = _setting(
        "Files", None, "Set N examples of --train aside for validation.", 0, 10**5)
    tensorboard: bool = _setting("Files", False, "Also log for TensorBoard, in the run folder.")
    encoding: str = _setting("Files", "utf-8", "Encoding of files with no byte order mark.")
    columns: str | Sequence[str | int] | None = _setting(
        "Files", None, "The source and target columns of a tabular file, as en,fr or 2,4. "
        "A + joins columns, as in instruction+input,output.")
    header: bool | None = _setting(
        "Files", None, "Whether a table's first row names its columns. By default it is judged.")

    memory: int | str | None = _setting(
        "Budget", None, "Memory budget, as 512MiB, 2GB or 50%. By default 80% of available memory.")
    device: str = _setting("Budget", "auto", "auto, cpu, cuda or cuda:N.")
    threads: int | None = _setting("Budget", None, "CPU threads. By default PyTorch's.", high=1024)

    preset: Literal["tiny", "small", "base"] | None = _setting(
        "Model", None, "Sets the sizes below.")
    arch: Arch | None = _setting(
        "Model", None, "lstm and gru use neither --ffn nor --heads.")
    n_enc_layers: int | None = _setting("Model", None, "Encoder layers.", high=1000)
    n_dec_layers: int | None = _setting("Model", None, "Decoder layers.", high=1000)
    dim: int | None = _setting("Model", None, "Width of embeddings and layers.", high=2**16)
    ffn: int | None = _setting("Model", None, "Width of the feed-forward blocks.", high=2**18)
    heads: int | None = _setting("Model", None, "Attention heads; divides --dim.", high=2**10)
    dropout: float | None = _regulariser(
        "Model", "dropout", "For embeddings and layer outputs.", 0.99)

    tokens: Literal["bpe", "unigram", "word", "char"] | None = _setting(
        "Text", None, "Tokenizer type.")
    vocab_size: int | None = _setting(
        "Text", None, "Maximum number of subwords, for all languages.", 5, 2**22)
    vocab: FileName | None = _setting("Text", None, "An existing SentencePiece model to use.")
    max_len: int | None = _setting(
        "Text", None, "Examples with more tokens are left out.", 1, LONGEST)

    prefix: str | None = _setting(
        "Pretrained", None, "Text to put before each source, such as T5's name of a task.")
    add_language: str | None = _setting(
        "Pretrained", None, "Add these language codes, and the characters that the model lacks.")
    prompt: str | None = _setting(
        "Pretrained", None, "How to ask a language model for a translation, with {text}, and if "
        "you like {source_language} and {target_language}.")
    system: str | None = _setting(
        "Pretrained", None, "A system message, for each conversation that has none.")
    template: bool | None = _setting(
        "Pretrained", None, "Whether prompts go through the chat template, if there is one.")
    lora: int | None = _setting(
        "Pretrained", None, "Train LoRA adapters of this rank, and not the weights.", high=1024)

    batch_tokens: int | None = _setting(
        "Update", None, "Target tokens in each objective's batch. "
        f"By default {_DEFAULT_BATCH_TOKENS}, or {_MONO_BATCH_TOKENS} with --mono.")
    batch_sentences: int | None = _setting("Update", None, "Examples per batch, not tokens.")
    lr: float | None = _setting("Update", None, "Peak learning rate. By default 0.5 / dim.", 0)
    warmup: int | None = _setting(
        "Update", None, "Warm-up updates; 0 keeps the rate constant.", 0)
    cooldown: float | None = _regulariser(
        "Update", "cooldown",
        "Final fraction of --steps or --epochs, in which the learning rate falls to 0.", 1)
    label_smoothing: float | None = _setting(
        "Update", None, "Probability spread over all subwords.", 0, 1)
    clip_norm: float = _setting("Update", 1.0, "Largest gradient norm; 0 turns clipping off.", 0)
    weight_decay: float | None = _regulariser(
        "Update", "weight_decay", "AdamW's, on all weights.", MANY)
    average: int = _setting(
        "Update", 0, "Save an EMA of the weights over about N updates; 0 turns it off.", 0)
    optimizer: Kind = _setting(
        "Update", "adamw", "The last two need less memory, and train a different model.")
    precision: Literal["auto", "fp32", "bf16"] = _setting(
        "Update", "auto", "Precision of matmuls. auto is bf16 where the hardware supports it.")
    seed: int = _setting("Update", 1, "Seed of weights, batches and dropout.", 0, 2**63 - 1)

    steps: int | None = _setting("Length", None, "Stop after this many updates.")
    epochs: int | None = _setting(
        "Length", None, f"Stop after this many epochs; {_DEFAULT_EPOCHS} if no limit is given.")
    minutes: float | None = _setting("Length", None, "Stop after this long, over all resumes.", 0)
    patience: int | None = _setting("Length", None, "Stop after N validations with no gain.")
    valid_every: int | None = _setting("Length", None, "Updates between validations.")
    save_every: int = _setting("Length", 500, "Updates between checkpoints.")

    share_enc: int | None = _setting(
        "Sharing", None, "Share the last N encoder layers between languages. By default all.", 0)
    share_dec: int | None = _setting(
        "Sharing", None, "Share the first N decoder layers between languages. By default all.", 0)
    share_lang_emb: bool | None = _setting(
        "Sharing", None, "Share one input embedding between all languages.")
    share_encdec_emb: bool | None = _setting(
        "Sharing", None, "Tie the encoder's and the decoder's input embeddings.")
    share_decpro_emb: bool | None = _setting(
        "Sharing", None, "Tie the decoder's input embedding to its output projection.")
    share_output_emb: bool | None = _setting(
        "Sharing", None, "Share one output projection between all languages.")
    sparse_emb: bool = _setting(
        "Sharing", False, "Shard untied input embeddings between ranks; update only the rows used.")

    para_directions: str | None = _setting(
        "Objectives", None, "Directions to train on parallel text, such as en-fr,fr-en. "
        "By default those of --train, and with --mono their reverses too.")
    mono_directions: str | None = _setting(
        "Objectives", None, "Languages to denoise, such as en,fr. By default all of --mono.")
    pivo_directions: str | None = _setting(
        "Objectives", None, "Back-translations, such as fr-en-fr. By default all possible.")
    lambda_xe_para: float | str | None = _setting(
        "Objectives", None, "Parallel-text loss weight: a number, or a schedule as 0:1,1000:0.1.")
    lambda_xe_mono: float | str | None = _setting("Objectives", None, "Denoising loss weight.")
    lambda_xe_otfd: float | str | None = _setting(
        "Objectives", None, "Back-translation loss weight.")
    word_shuffle: float | None = _setting(
        "Objectives", None, "Noise: words move by less than this many places. By default 3.", 0)
    word_dropout: float | None = _setting(
        "Objectives", None, "Noise: fraction of words dropped. By default 0.1.", 0, 1)
    word_blank: float | None = _setting(
        "Objectives", None, "Noise: fraction of words masked. By default 0.1.", 0, 1)
    word_swap: float | None = _setting(
        "Objectives", None, "Noise: fraction of batches translated word by word.", 0, 1)
    pretrained_emb: FileName | None = _setting(
        "Objectives", None, "Initialise the input embeddings from this .vec file.")
    pretrained_out: bool = _setting(
        "Objectives", False, "Initialise the output projection from --pretrained-emb too.")
    # fmt: on

    def __post_init__(self) -> None:
        for name in FILE_LISTS:
            files = getattr(self, name)
            if files is None or isinstance(files, str | os.PathLike):
                object.__setattr__(self, name, (files,) if files else ())
        for setting in fields(self):
            check_setting(setting.name, getattr(self, setting.name))
        if self.batch_tokens is not None and self.batch_sentences is not None:
            raise InputError("--batch-tokens and --batch-sentences both set the batch. Give one.")
        if self.holdout and (self.valid or (self.mono and not self.train)):
            raise InputError("--holdout takes pairs from --train in place of --valid. Drop one.")
        if not self.init:  # or else the sizes that are not given are the starting model's
            check_sizes(self)
            refuse_pretrained_settings(self)
        ties_known = not self.init or self.share_encdec_emb is not None
        if all(ties(self).values()) and self.sparse_emb and ties_known:
            raise InputError(NO_SPARSE_EMBEDDING)
        if self.pretrained_out and not self.pretrained_emb:
            raise InputError("--pretrained-out needs the vectors. Add --pretrained-emb FILE.")
        if self.init and (self.vocab or self.pretrained_emb):
            other = "--vocab" if self.vocab else "--pretrained-emb"
            raise InputError(f"--init brings its own vocabulary and embeddings. Drop {other}.")


_FIELDS = {setting.name: setting for setting in fields(TrainConfig)}


def given(config: TrainConfig) -> list[str]:
    """Return the names of the settings that were not left at their defaults."""

    def is_given(value: object, default: object) -> bool:
        return bool(value) if default == () else value != default

    return [name for name, each in _FIELDS.items() if is_given(getattr(config, name), each.default)]


def given_or_usual(config: TrainConfig, name: str) -> Any:
    value = getattr(config, name)
    return USUAL.get(name) if value is None else value


def settings_in(*groups: str) -> list[str]:
    return [name for name, setting in _FIELDS.items() if setting.metadata["group"] in groups]


def refuse_pretrained_settings(config: TrainConfig) -> None:
    chosen = [name for name in given(config) if getattr(config, name) != ""]
    names = [name for name in settings_in("Pretrained") if name in chosen]
    if names:
        raise InputError(
            f"{flag(names[0])} is for a Hugging Face model. Name one with --init, or drop it."
        )


def check_setting(name: str, value: object) -> None:
    """Raise `InputError` if `value` is invalid for this setting, whatever the other settings."""
    check_value(_FIELDS[name], value)


def sizes(config: TrainConfig) -> dict[str, int]:
    """Return the model's sizes, taking any that were not given from the preset."""
    preset = zip(PRESET_FIELDS, _PRESETS[given_or_usual(config, "preset")], strict=True)
    return {name: getattr(config, name) or size for name, size in preset}


def ties(config: TrainConfig) -> dict[str, bool]:
    """Return which embeddings are tied. All are, unless a flag says or implies otherwise."""
    languages = config.share_lang_emb is not False
    output = languages if config.share_output_emb is None else config.share_output_emb
    projection = config.share_decpro_emb
    if projection is None:
        projection = output or not languages
    # A projection tied to the decoder's embedding is shared exactly when that embedding is.
    if projection and output != languages:
        conflict = (
            "--share-output-emb contradicts --no-share-lang-emb"
            if output
            else "--no-share-output-emb contradicts --share-lang-emb"
        )
        raise InputError(
            f"{conflict} while the projection is the decoder's embedding (--share-decpro-emb). "
            "Pass --no-share-decpro-emb, or drop one of them."
        )
    return {
        "share_lang_emb": languages,
        "share_encdec_emb": config.share_encdec_emb is not False,
        "share_decpro_emb": projection,
        "share_output_emb": output,
    }


def check_sizes(config: TrainConfig) -> None:
    size = sizes(config)
    for side, shared in (("enc", config.share_enc), ("dec", config.share_dec)):
        layers = size[f"n_{side}_layers"]
        if (shared or 0) > layers:
            raise InputError(
                f"--share-{side} {shared} is more than the {layers} layers of --n-{side}-layers. "
                f"Share {layers} at most."
            )
    if given_or_usual(config, "arch") == "transformer" and size["dim"] % size["heads"]:
        raise InputError(
            f"--dim {size['dim']} is not a multiple of --heads {size['heads']}. Change one."
        )


def implied_settings(config: TrainConfig) -> dict[str, Any]:
    """Return the defaults of the settings that were not given, and loss weights in normal form."""
    defaults = USUAL | TINY if _is_tiny(config) else USUAL
    filled = {name: value for name, value in defaults.items() if getattr(config, name) is None}
    filled |= sizes(config) | ties(config)
    for name in WEIGHT_SETTINGS:
        weight = getattr(config, name)
        if weight is not None:
            filled[name] = str(LossWeight.parse(str(weight)))
    if config.lr is None:
        filled["lr"] = 0.5 / filled["dim"]
    if config.batch_sentences is None and config.batch_tokens is None:
        filled["batch_tokens"] = _MONO_BATCH_TOKENS if config.mono else _DEFAULT_BATCH_TOKENS
    limits = config.steps, config.epochs, config.minutes, config.patience
    if all(limit is None for limit in limits):
        filled["epochs"] = _DEFAULT_EPOCHS
    return filled


def _is_tiny(config: TrainConfig) -> bool:
    is_transformer = given_or_usual(config, "arch") == "transformer"
    return config.preset == "tiny" and is_transformer and not config.mono
