"""The backend for Hugging Face's causal language models. This module does not import torch."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from scrimp.backends._registration import CHAT, Implementation
from scrimp.backends.causal._files import (
    GENERATION_CONFIG,
    SMALL_FILES,
    CausalFiles,
    kept_by_a_run,
    positions_of,
)
from scrimp.backends.huggingface._hub_model import is_encoder_decoder, require_package
from scrimp.errors import InputError
from scrimp.memory._allocator import without_collecting
from scrimp.runs._folder import RunFolder
from scrimp.runs._record import flag
from scrimp.settings._config import TrainConfig, given, settings_in
from scrimp.settings._resolve import ResolvedRun, resolve, resolve_without_pairs
from scrimp.settings._saved import Wishes, read_config
from scrimp.settings._text_files import TextFiles
from scrimp.text.conversations._prompts import check_prompt

_FROM_THE_MODEL = {*settings_in("Model", "Sharing"), "tokens", "vocab_size"} - {"dropout"}
_NOT_FOR_CHAT = {
    *_FROM_THE_MODEL,
    *settings_in("Objectives"),
    *("mono", "average", "optimizer", "prefix", "add_language"),
}
# AdamW moves each weight by about the rate, so a wider layer's output moves further. This gives
# 1e-4 at a width of 576, and the usual 2e-5 or so at 3,072.
_RATE_TIMES_WIDTH = 0.06
_LORA_RATE_FACTOR = 10  # an adapter starts at zero, and its two factors scale each other's steps
_HIGHEST_LORA_RATE = 5e-4


class Causal:
    name = "causal"
    task = CHAT
    learns_vocabulary = False
    is_pretrained = True
    unused_settings = frozenset(_FROM_THE_MODEL)
    file_names: tuple[str, ...] = SMALL_FILES
    editable_files = frozenset({GENERATION_CONFIG})
    unknown_tokens_advice = ""

    def accepts(self, config: TrainConfig) -> bool:
        return bool(config.init) and not is_encoder_decoder(str(config.init))

    def inherited_settings(
        self, config: TrainConfig, parent: RunFolder, files: TextFiles | None
    ) -> dict[str, Any]:
        is_run = parent.config.is_file()
        model = CausalFiles.find(parent.path if is_run else str(config.init))
        is_resuming = is_run and parent.path == Path(config.out or "")
        if model.has_adapter and not is_resuming:
            raise InputError(
                f"{model} holds only an adapter. Merge it first, with scrimp export {model} "
                "--format huggingface, and start from that."
            )
        _refuse_other_settings(config, model)
        if config.lora:
            require_package("peft", "--lora")
        positions = positions_of(model.config)
        if (config.max_len or 0) > positions:
            raise InputError(
                f"--max-len {config.max_len} is too long for {model}. Give {positions} at most."
            )
        rate = _RATE_TIMES_WIDTH / model.width
        if config.lora:
            rate = min(_LORA_RATE_FACTOR * rate, _HIGHEST_LORA_RATE)
        # Few of these models were made with dropout, and without it examples need no padding.
        defaults = {"lr": rate, "max_len": positions, "dropout": 0.0, "label_smoothing": 0.0}
        return {name: value for name, value in defaults.items() if getattr(config, name) is None}

    def starting_files(self, config: TrainConfig) -> dict[str, bytes]:
        files = CausalFiles.find(str(config.init)).run_files()
        return kept_by_a_run(files, has_adapter=bool(config.lora))

    def read_run(self, folder: RunFolder) -> ResolvedRun:
        return resolve_for_causal(read_config(folder))

    def as_a_run(self, folder: RunFolder) -> ResolvedRun:
        model = CausalFiles.find(folder.path)
        return resolve(TrainConfig(init=folder.path, **model.wording))

    def for_inference(self, run: ResolvedRun, folder: RunFolder, wishes: Wishes) -> ResolvedRun:
        if wishes.prefix:
            raise InputError(f"{folder.path} is a language model, which takes --prompt.")
        if wishes.prompt is not None:
            check_prompt(wishes.prompt)
        return replace(run, config=replace(run.config, **wishes.given()))

    def without_torch(self, run: ResolvedRun, folder: RunFolder, device: str) -> None:
        return None

    def describe(self, run: ResolvedRun) -> str:
        config = run.config
        if config.lora:
            return f"{config.init} with LoRA of rank {config.lora}"
        return str(config.init)

    def load(self) -> Implementation:
        with without_collecting():
            from scrimp.backends.causal._export import export
            from scrimp.backends.causal._translating import PromptedInference

        return Implementation(None, PromptedInference, export, lambda _: ["torch"])


def resolve_for_causal(config: TrainConfig) -> ResolvedRun:
    """A run has a prompt exactly if its files hold pairs."""
    if config.prompt is None:
        return resolve_without_pairs(config)
    return resolve(config)


def _refuse_other_settings(config: TrainConfig, model: CausalFiles) -> None:
    refused = [name for name in given(config) if name in _NOT_FOR_CHAT]
    if refused:
        raise InputError(
            f"{flag(refused[0])} does not apply to {model}, a language model. Drop it."
        )
