"""The backend for Hugging Face's encoder-decoders. This module does not import torch."""

from dataclasses import replace
from typing import Any

from scrimp.backends._registration import TRANSLATION, Implementation, with_wished_prefix
from scrimp.backends.huggingface._fine_tuning import fine_tuning_settings
from scrimp.backends.huggingface._pretrained import SMALL_FILES, Pretrained
from scrimp.memory._allocator import without_collecting
from scrimp.runs._folder import RunFolder
from scrimp.settings._config import TrainConfig, settings_in
from scrimp.settings._resolve import ResolvedRun, resolve
from scrimp.settings._saved import Wishes, read_run
from scrimp.settings._shape import require_shape
from scrimp.settings._text_files import TextFiles

_FROM_THE_MODEL = {*settings_in("Model", "Sharing"), "tokens", "vocab_size"}


class HuggingFace:
    name = "huggingface"
    task = TRANSLATION
    learns_vocabulary = False
    is_pretrained = True
    unused_settings = frozenset(_FROM_THE_MODEL - {"dropout"})
    file_names: tuple[str, ...] = SMALL_FILES
    editable_files = frozenset({"generation_config.json"})  # as transformers' users do
    unknown_tokens_advice = "--add-language with the language's code adds the missing characters."

    def accepts(self, config: TrainConfig) -> bool:
        return bool(config.init)

    def inherited_settings(
        self, config: TrainConfig, parent: RunFolder, files: TextFiles | None
    ) -> dict[str, Any]:
        is_run = parent.config.is_file()
        # As a path, ./name would lose the dot that tells it from a name on the hub.
        model = Pretrained.find(parent.path if is_run else str(config.init))
        require_shape(config, model.shape(), str(model))
        taken: dict[str, Any] = {}
        if config.prefix is None:
            taken["prefix"] = read_run(parent).config.prefix if is_run else model.prefix
        return taken | fine_tuning_settings(replace(config, **taken), model, files)

    def starting_files(self, config: TrainConfig) -> dict[str, bytes]:
        from scrimp.backends.huggingface.tokenizing._correcting import corrected

        init = str(config.init)
        return corrected(Pretrained.find(init).run_files(), init)

    def read_run(self, folder: RunFolder) -> ResolvedRun:
        return read_run(folder)

    def as_a_run(self, folder: RunFolder) -> ResolvedRun:
        Pretrained.find(folder.path)  # which refuses it before torch is imported
        return resolve(TrainConfig(init=folder.path))

    def for_inference(self, run: ResolvedRun, folder: RunFolder, wishes: Wishes) -> ResolvedRun:
        return with_wished_prefix(run, folder, wishes)

    def without_torch(self, run: ResolvedRun, folder: RunFolder, device: str) -> None:
        return None

    def describe(self, run: ResolvedRun) -> str:
        config = run.config
        if config.lora:
            return f"{config.init} with LoRA of rank {config.lora}"
        return str(config.init)

    def load(self) -> Implementation:
        with without_collecting():
            from scrimp.backends.huggingface._export import export
            from scrimp.backends.huggingface._inference import PretrainedInference
            from scrimp.backends.huggingface._planning import PretrainedPlanner

        return Implementation(PretrainedPlanner, PretrainedInference, export, lambda _: ["torch"])
