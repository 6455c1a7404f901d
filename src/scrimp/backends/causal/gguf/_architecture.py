"""How llama.cpp describes a decoder, and what all the families have in common."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scrimp.backends.causal.gguf._requiring import unsupported

Floats = NDArray[np.float32]
Settings = dict[str, int | float | str]

EMBEDDING = "token_embd.weight"
HEAD = "output.weight"

# The weights of a layer: transformers' names, and llama.cpp's.
PROJECTIONS = {
    "self_attn.q_proj.weight": "attn_q.weight",
    "self_attn.k_proj.weight": "attn_k.weight",
    "self_attn.v_proj.weight": "attn_v.weight",
    "self_attn.o_proj.weight": "attn_output.weight",
    "mlp.gate_proj.weight": "ffn_gate.weight",
    "mlp.up_proj.weight": "ffn_up.weight",
    "mlp.down_proj.weight": "ffn_down.weight",
}
NORMS = {
    "input_layernorm.weight": "attn_norm.weight",
    "post_attention_layernorm.weight": "ffn_norm.weight",
}
HEAD_NORMS = {
    "self_attn.q_norm.weight": "attn_q_norm.weight",
    "self_attn.k_norm.weight": "attn_k_norm.weight",
}


def _unchanged(name: str, rows: Floats) -> Floats:
    return rows


@dataclass(frozen=True)
class Architecture:
    """A model in llama.cpp's terms.

    Attributes:
        name: llama.cpp's name for the family.
        config: The config of the language model.
        settings: The metadata, whose keys go after `name` and a dot.
        sources: For each tensor of the file, its name in transformers' model.
        convert: Given a tensor's name in the file and some of its rows, returns the rows as
            llama.cpp wants them. Rows of queries and keys come in whole heads.
        constants: Tensors of the file that are computed from the config.
        ignored: The prefixes of the weights that are not the language model's.
    """

    name: str
    config: Any
    settings: Settings
    sources: Mapping[str, str]
    convert: Callable[[str, Floats], Floats] = _unchanged
    constants: Mapping[str, Floats] = field(default_factory=dict)
    ignored: tuple[str, ...] = ()


def head_size(config: Any) -> int:
    stated = getattr(config, "head_dim", None)
    return int(stated or config.hidden_size // config.num_attention_heads)


def size_settings(config: Any) -> Settings:
    return {
        "vocab_size": config.vocab_size,
        "context_length": config.max_position_embeddings,
        "block_count": config.num_hidden_layers,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": head_size(config),
        "attention.value_length": head_size(config),
        "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
        "rope.dimension_count": head_size(config),
    }


def tensor_sources(config: Any, layer: Mapping[str, str], body: str = "model") -> dict[str, str]:
    """Name every tensor, given those of one layer and the module that holds the layers."""
    sources = {EMBEDDING: f"{body}.embed_tokens.weight"}
    for index in range(config.num_hidden_layers):
        for source, name in layer.items():
            sources[f"blk.{index}.{name}"] = f"{body}.layers.{index}.{source}"
    sources["output_norm.weight"] = f"{body}.norm.weight"
    sources[HEAD] = "lm_head.weight"
    return sources


def require_value(config: Any, key: str, expected: object) -> None:
    value = getattr(config, key)
    if value != expected:
        raise unsupported(f"a {config.model_type} model with {key}={value!r}")


def require_off(config: Any, *keys: str) -> None:
    for key in keys:
        if getattr(config, key, None):
            require_value(config, key, None)


def require_full_attention(config: Any) -> None:
    """Refuse a sliding window, unless no layer uses it or no text can outgrow it."""
    window = getattr(config, "sliding_window", None)
    if window is None or window >= config.max_position_embeddings:
        return
    layer_types = getattr(config, "layer_types", None)
    if layer_types is None or "sliding_attention" in layer_types:
        raise unsupported(f"a {config.model_type} model with sliding_window={window}")
