"""Qwen3, which normalises each head's queries and keys."""

from typing import Any

from scrimp.backends.causal.gguf._architecture import (
    HEAD_NORMS,
    NORMS,
    PROJECTIONS,
    Architecture,
    require_full_attention,
    require_off,
    require_value,
    size_settings,
    tensor_sources,
)
from scrimp.backends.causal.gguf._rope import rope_settings


def describe(config: Any) -> Architecture:
    require_value(config, "hidden_act", "silu")
    require_off(config, "attention_bias")
    require_full_attention(config)
    rope = rope_settings(config.rope_parameters, ("default", "linear", "yarn"))
    return Architecture(
        name="qwen3",
        config=config,
        settings=size_settings(config) | rope,
        sources=tensor_sources(config, PROJECTIONS | NORMS | HEAD_NORMS),
    )
