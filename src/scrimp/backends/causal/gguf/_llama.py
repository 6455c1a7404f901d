"""Llama, and the models that are built like it, such as SmolLM2 and Mistral."""

from functools import partial
from typing import Any

from scrimp.backends.causal.gguf._architecture import (
    NORMS,
    PROJECTIONS,
    Architecture,
    Floats,
    head_size,
    require_full_attention,
    require_off,
    require_value,
    size_settings,
    tensor_sources,
)
from scrimp.backends.causal.gguf._rope import llama3_divisors, rope_settings


def describe(config: Any) -> Architecture:
    require_value(config, "hidden_act", "silu")
    require_off(config, "attention_bias", "mlp_bias")
    require_full_attention(config)
    rope = config.rope_parameters
    settings = size_settings(config) | rope_settings(rope, ("default", "linear", "yarn", "llama3"))
    constants = {}
    if rope["rope_type"] == "llama3":
        constants["rope_freqs.weight"] = llama3_divisors(rope, head_size(config))
    return Architecture(
        name="llama",
        config=config,
        settings=settings,
        sources=tensor_sources(config, PROJECTIONS | NORMS),
        convert=partial(_interleave_heads, head_size(config)),
        constants=constants,
    )


def _interleave_heads(size: int, name: str, rows: Floats) -> Floats:
    """transformers rotates a head's first half with its second; here llama.cpp pairs neighbours."""
    if not name.endswith((".attn_q.weight", ".attn_k.weight")):
        return rows
    halves = rows.reshape(-1, 2, size // 2, rows.shape[1])
    return halves.swapaxes(1, 2).reshape(rows.shape)
