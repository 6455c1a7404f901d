"""Making transformers' causal language model and its tokenizer, with no code from the hub."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from scrimp.backends.causal._files import CONFIG, VOCABULARY_FILES, CausalFiles, end_ids
from scrimp.backends.causal._format import ChatFormat, Wording
from scrimp.backends.huggingface._files import Files
from scrimp.backends.huggingface._model import loading, skeleton, unchanged, whole_load_bytes
from scrimp.backends.huggingface.tokenizing._loading import tokenizer_from
from scrimp.errors import InputError
from scrimp.memory.storage._scratch_file import ScratchFile
from scrimp.runs._folder import RunFolder
from scrimp.train_step import load_in_slices


def load_format(files: Files, name: str, wording: Wording) -> ChatFormat:
    causal_config(files, name)  # so that the wrong kind of model is refused as that
    if not any(file in files for file in VOCABULARY_FILES):  # transformers would make one up
        raise InputError(
            f"{name} has no tokenizer. Save it there with tokenizer.save_pretrained, or copy its "
            "files from the model that this one was made from."
        )
    tokenizer = tokenizer_from(files, name)
    with loading(name):
        ends = end_ids(files)
    return ChatFormat(tokenizer, ends, name, wording)


def causal_config(files: Files, name: object, dropout: float = 0.0) -> Any:
    """Return transformers' config, with `dropout` for every kind that the model has."""
    settings = json.loads(files[CONFIG])
    kind = settings.get("model_type")
    if not isinstance(kind, str) or kind not in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        raise InputError(
            f"{name} is a model of the type {kind!r}, which transformers cannot build as a causal "
            "language model without code from the hub. Upgrade transformers, or give another."
        )
    # An encoder has a causal class too, in which each token would see the one to predict.
    if kind in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not settings.get("is_decoder"):
        raise InputError(
            f"{name} is an encoder, of the type {kind!r}. The commands take causal language models "
            "and encoder-decoders. Train any other with scrimp.TrainStep."
        )
    with loading(name):
        config = transformers.CONFIG_MAPPING[kind].from_dict(_without_code(settings))
    for each in {id(each): each for each in (config, config.get_text_config())}.values():
        each.dtype = torch.float32
        for key, value in list(vars(each).items()):
            if "drop" in key and type(value) in (int, float):
                # Dropping whole layers or paths is not what --dropout asks for.
                is_dropout = "dropout" in key or key.endswith("pdrop")
                setattr(each, key, dropout if is_dropout else 0.0)
    return config


def causal_skeleton(config: Any, name: object, distinct: Collection[str] = ()) -> Any:
    model = skeleton(config, name, distinct, transformers.AutoModelForCausalLM)
    model.generation_config = transformers.GenerationConfig()  # type: ignore[no-untyped-call]
    return model


def stays_in_its_files(source: CausalFiles, scratch: Path | None) -> bool:
    """Return whether a model's large weights can be read from its own files as they are needed."""
    return not whole_load_bytes(source, scratch)


def load_causal(source: CausalFiles, config: Any, scratch: Path | None) -> Any:
    """Load a model that computes in fp32. Large weights keep their files and types if they can."""
    run = RunFolder(source.folder)
    if run.config.is_file():
        run.model_metadata()  # checks the file
    with unchanged(source, source.weight_files()), loading(source):
        model, report = load_in_slices(
            transformers.AutoModelForCausalLM,
            source.folder,
            ScratchFile(scratch) if scratch else None,
            keeps_types=stays_in_its_files(source, scratch),
            config=config,
            # The folder's own may sample, or name remote code.
            generation_config=transformers.GenerationConfig(),  # type: ignore[no-untyped-call]
            dtype=torch.float32,
            trust_remote_code=False,
            use_kernels=False,  # on a GPU, transformers would fetch their code from the hub
            output_loading_info=True,
        )
    missing = sorted(report["missing_keys"])
    if missing:  # transformers has filled them with noise
        raise InputError(
            f"{source} lacks {len(missing)} of its weights, such as {missing[0]}. Restore them."
        )
    return model.eval()


def _without_code(settings: dict[str, Any]) -> dict[str, Any]:
    """A config may name an attention kernel on the hub, which is code."""
    return {
        key: _without_code(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if "_implementation" not in key and key != "auto_map"
    }
