"""Writing a decoder-only model as a GGUF file and a Modelfile, in flat memory."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from scrimp.backends.causal.gguf import _gemma3, _llama, _qwen2, _qwen3
from scrimp.backends.causal.gguf._architecture import Architecture
from scrimp.backends.causal.gguf._modelfile import modelfile
from scrimp.backends.causal.gguf._prompting import add_prompting, prompting_of
from scrimp.backends.causal.gguf._requiring import gguf_package, unsupported
from scrimp.backends.causal.gguf._splitting import splitting_of
from scrimp.backends.causal.gguf._tensors import OutOfRange, Tensors, Weights, chunk_memory
from scrimp.backends.causal.gguf._vocabulary import (
    add_special_ids,
    add_vocabulary,
    require_rows_for_tokens,
    vocabulary_memory,
)
from scrimp.memory._allocator import trim_heap
from scrimp.memory._sizes import MIB

__all__ = ["Weights", "needed_bytes", "require_supported", "write_gguf"]

_GGUF_NAME = "model.gguf"
_FAMILIES: dict[str, Callable[[Any], Architecture]] = {
    "llama": _llama.describe,
    "mistral": _llama.describe,
    "qwen2": _qwen2.describe,
    "qwen3": _qwen3.describe,
    "gemma3_text": _gemma3.describe,
    "gemma3": _gemma3.describe_multimodal,
}
# For importing gguf, and compiling the chat template.
_LIBRARY_BYTES = 16 * MIB
# llama.cpp strips the spaces after special tokens in any model that has this in its name.
_PHI3_NAME = re.compile("(phi)-?(3)", re.IGNORECASE)


def require_supported(config: Any, tokenizer: Any, *, int8: bool) -> None:
    """Raise `InputError` unless llama.cpp would compute what transformers does.

    `int8` rules nothing out, since a tensor that Q8_0 cannot hold keeps 16 bits.
    """
    gguf_package()
    architecture = _describe(config)
    prompting_of(tokenizer, splitting_of(tokenizer))
    require_rows_for_tokens(tokenizer, architecture.config.vocab_size)


def needed_bytes(config: Any, tokenizer: Any) -> int:
    """The most memory that `write_gguf` adds, including the arrays that `Weights.rows` returns."""
    text_config = _describe(config).config
    vocabulary = vocabulary_memory(tokenizer, text_config.vocab_size)
    return _LIBRARY_BYTES + vocabulary + chunk_memory(text_config)


def write_gguf(
    folder: Path,
    config: Any,
    tokenizer: Any,
    weights: Weights,
    *,
    name: str,
    stop_ids: Sequence[int],
    system: str | None,
    int8: bool,
) -> None:
    """Write `model.gguf` and `Modelfile` into `folder`.

    Args:
        folder: An empty folder.
        config: The model's config.
        tokenizer: The model's tokenizer, with its chat template if it has one.
        weights: The model's weights.
        name: The name that the file gives the model.
        stop_ids: The tokens that stop an answer. The first is the one that ends a turn.
        system: The system prompt for Ollama.
        int8: Whether matrices are Q8_0, and not 16 bits.
    """
    require_supported(config, tokenizer, int8=int8)
    architecture = _describe(config)
    splitting = splitting_of(tokenizer)
    prompting = prompting_of(tokenizer, splitting)
    tensors = Tensors(architecture, weights, int8=int8)
    for_ollama = modelfile(_GGUF_NAME, tokenizer, prompting, stop_ids, system)
    path = folder / _GGUF_NAME
    vocab_size = architecture.config.vocab_size

    def write_header() -> None:
        writer = gguf_package().GGUFWriter(path, architecture.name)
        _add_model(writer, architecture, name, int8)
        add_prompting(writer, tokenizer, prompting)
        add_special_ids(writer, tokenizer, stop_ids, vocab_size)
        add_vocabulary(writer, tokenizer, splitting, vocab_size)
        _write_header(writer, tensors)

    write_header()
    try:
        _append_tensors(path, tensors)
    except OutOfRange:
        # The header states the types. This is too rare to read every model twice for it.
        tensors.widen()
        write_header()
        _append_tensors(path, tensors)
    (folder / "Modelfile").write_bytes(for_ollama.encode())


def _describe(config: Any) -> Architecture:
    describe = _FAMILIES.get(config.model_type)
    if describe is None:
        raise unsupported(
            f"a {config.model_type} model, only Llama, Mistral, Qwen2, Qwen3 and Gemma 3"
        )
    return describe(config)


def _add_model(writer: Any, architecture: Architecture, name: str, int8: bool) -> None:
    gguf = gguf_package()
    writer.add_type("model")
    writer.add_name(_PHI3_NAME.sub(r"\1 \2", name))
    writer.add_file_type(gguf.LlamaFileType["MOSTLY_Q8_0" if int8 else "MOSTLY_F16"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    adders = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
    for key, value in architecture.settings.items():
        adders[type(value)](f"{architecture.name}.{key}", value)


def _write_header(writer: Any, tensors: Tensors) -> None:
    for tensor in tensors.listed:
        writer.add_tensor_info(
            tensor.name, tensor.shape, np.float32, tensor.nbytes, raw_dtype=tensor.ggml_type
        )
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()


def _append_tensors(path: Path, tensors: Tensors) -> None:
    """gguf's writer takes only whole tensors, and one may be larger than the budget."""
    trim_heap()  # The vocabulary is written, and freed.
    alignment = gguf_package().GGUF_DEFAULT_ALIGNMENT
    with path.open("ab") as file:
        file.write(bytes(-file.tell() % alignment))
        for tensor in tensors.listed:
            tensors.write(tensor, file)
            file.write(bytes(-file.tell() % alignment))
