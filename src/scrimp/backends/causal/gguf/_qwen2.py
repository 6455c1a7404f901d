"""Qwen2 and Qwen2.5, whose queries, keys and values have biases."""

from typing import Any

from scrimp.backends.causal.gguf._architecture import (
    NORMS,
    PROJECTIONS,
    Architecture,
    head_size,
    require_full_attention,
    require_value,
    size_settings,
    tensor_sources,
)
from scrimp.backends.causal.gguf._requiring import unsupported
from scrimp.backends.causal.gguf._rope import rope_settings

_BIASES = {
    "self_attn.q_proj.bias": "attn_q.bias",
    "self_attn.k_proj.bias": "attn_k.bias",
    "self_attn.v_proj.bias": "attn_v.bias",
}


def describe(config: Any) -> Architecture:
    require_value(config, "hidden_act", "silu")
    require_full_attention(config)
    if head_size(config) * config.num_attention_heads != config.hidden_size:
        raise unsupported(f"a qwen2 model with head_dim={head_size(config)}")
    rope = rope_settings(config.rope_parameters, ("default", "linear", "yarn"))
    return Architecture(
        name="qwen2",
        config=config,
        settings=size_settings(config) | rope,
        sources=tensor_sources(config, PROJECTIONS | _BIASES | NORMS),
    )
