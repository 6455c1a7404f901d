"""Gemma 3. Of the class that also sees images, only the language model is exported."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

from scrimp.backends.causal.gguf._architecture import (
    HEAD_NORMS,
    PROJECTIONS,
    Architecture,
    Floats,
    Settings,
    head_size,
    require_off,
    require_value,
    size_settings,
    tensor_sources,
)
from scrimp.backends.causal.gguf._requiring import unsupported
from scrimp.backends.causal.gguf._rope import require_rope, rope_settings

_NORMS = {
    "input_layernorm.weight": "attn_norm.weight",
    "post_attention_layernorm.weight": "post_attention_norm.weight",
    "pre_feedforward_layernorm.weight": "ffn_norm.weight",
    "post_feedforward_layernorm.weight": "post_ffw_norm.weight",
}
# llama.cpp gives every sixth layer full attention. Older releases read no other pattern.
_FULL_ATTENTION_EVERY = 6
# llama.cpp knows the 27B model by its depth, and scales its queries in another way.
_LAYERS_OF_27B = 62


def describe(config: Any, body: str = "model") -> Architecture:
    require_value(config, "hidden_activation", "gelu_pytorch_tanh")
    require_off(config, "attention_bias", "use_bidirectional_attention")
    require_off(config, "attn_logit_softcapping", "final_logit_softcapping")
    rope = rope_settings(config.rope_parameters["full_attention"], ("default", "linear"))
    return Architecture(
        name="gemma3",
        config=config,
        settings=size_settings(config) | rope | _window_settings(config),
        sources=tensor_sources(config, PROJECTIONS | _NORMS | HEAD_NORMS, body),
        convert=partial(_convert_norms, _query_correction(config)),
    )


def describe_multimodal(config: Any) -> Architecture:
    language_model = describe(config.text_config, "model.language_model")
    return replace(language_model, ignored=("model.vision_tower.", "model.multi_modal_projector."))


def _window_settings(config: Any) -> Settings:
    for number, layer_type in enumerate(config.layer_types, start=1):
        is_full = layer_type == "full_attention"
        should_be_full = number % _FULL_ATTENTION_EVERY == 0
        if is_full != should_be_full:
            raise unsupported(
                "a Gemma 3 model unless its layer_types give full attention to every sixth layer "
                "and no other"
            )
    rope = config.rope_parameters["sliding_attention"]
    require_rope(rope, ("default",))
    return {
        "attention.sliding_window": config.sliding_window,
        "rope.freq_base_swa": float(rope["rope_theta"]),
        "rope.local.freq_base": float(rope["rope_theta"]),  # Ollama's name for the same
    }


def _query_correction(config: Any) -> float:
    """The file cannot state `query_pre_attn_scalar`, so the queries' norm makes up for it."""
    assumed = head_size(config)
    if config.num_hidden_layers == _LAYERS_OF_27B:
        assumed = config.hidden_size // config.num_attention_heads
    return math.sqrt(assumed / config.query_pre_attn_scalar)


def _convert_norms(query_correction: float, name: str, rows: Floats) -> Floats:
    """Gemma's norms multiply by one more than their weights, and llama.cpp's by the weights."""
    if name.endswith("norm.weight"):
        rows += 1
    if name.endswith(".attn_q_norm.weight"):
        rows *= query_correction
    return rows
