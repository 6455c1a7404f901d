"""Rotary position embeddings, and the ways of scaling them that llama.cpp computes alike."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from scrimp.backends.causal.gguf._architecture import Floats, Settings
from scrimp.backends.causal.gguf._requiring import unsupported

_COMMON_PARAMETERS = {"rope_type", "type", "rope_theta"}
_REQUIRED_PARAMETERS = {
    "default": set(),
    "linear": {"factor"},
    "yarn": {"factor", "original_max_position_embeddings"},
    "llama3": {"factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"},
}
# The values that llama.cpp assumes.
_ASSUMED = {"partial_rotary_factor": 1, "beta_fast": 32, "beta_slow": 1, "truncate": True}


def require_rope(rope: Mapping[str, Any], kinds: Collection[str]) -> None:
    kind = rope["rope_type"]
    if kind not in kinds:
        raise unsupported(f"this model's rope scaling, of type {kind!r}")
    required = _REQUIRED_PARAMETERS[kind]
    for key in sorted(required):
        if rope.get(key) is None:
            raise unsupported(f"rope scaling of type {kind!r} without {key}")
    for key in sorted(rope.keys() - required - _COMMON_PARAMETERS):
        if rope[key] not in (None, _ASSUMED.get(key)):
            raise unsupported(f"rope with {key}={rope[key]!r}")


def rope_settings(rope: Mapping[str, Any], kinds: Collection[str]) -> Settings:
    """The metadata for `rope`, which must be of one of the `kinds` that the family has."""
    require_rope(rope, kinds)
    kind = rope["rope_type"]
    settings: Settings = {"rope.freq_base": float(rope["rope_theta"])}
    if kind in ("linear", "yarn"):
        settings["rope.scaling.type"] = kind
        settings["rope.scaling.factor"] = float(rope["factor"])
    if kind == "yarn":
        settings["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    return settings


def llama3_divisors(rope: Mapping[str, Any], head_size: int) -> Floats:
    """What each frequency is divided by: 1 for the fast ones, and `factor` for the slow."""
    frequencies = float(rope["rope_theta"]) ** -(np.arange(0, head_size, 2) / head_size)
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
    low = rope["low_freq_factor"]
    high = rope["high_freq_factor"]
    unscaled_share = np.interp(turns, [low, high], [0, 1])
    scales = unscaled_share + (1 - unscaled_share) / rope["factor"]
    return np.asarray(1 / scales, dtype=np.float32)
