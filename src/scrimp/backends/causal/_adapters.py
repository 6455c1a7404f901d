"""LoRA adapters on a frozen model, through PEFT."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from scrimp.backends.huggingface._model import ADAPTER, loading
from scrimp.errors import InputError

_SEEDS = 2**62  # torch takes only a seed that fits in 64 bits
# A state-space mixer hands these layers' weights to a fused function, past any adapter.
_UNCALLED_IN_A_MIXER = "out_proj", "dt_proj"


def lora_config(model: Any, rank: int) -> Any:
    """Target every linear layer that text goes through, but the head."""
    import peft

    head = model.get_output_embeddings()
    inside = set(model.get_decoder().modules())
    layers = {
        name: module
        for name, module in model.named_modules()
        if type(module) in (nn.Linear, Conv1D) and module in inside and module is not head
        if not _is_uncalled(model, name)
    }
    if not layers:
        raise InputError("This model has no linear layer for --lora. Train all its weights.")
    return peft.LoraConfig(
        r=rank,
        lora_alpha=rank,
        target_modules=sorted(layers),
        fan_in_fan_out=any(type(module) is Conv1D for module in layers.values()),
        task_type="CAUSAL_LM",
    )


def add_adapters(model: Any, rank: int, seed: int) -> Any:
    """Freeze the weights, add adapters in fp32 that change nothing yet, and return their config."""
    import peft

    config = lora_config(model, rank)
    with torch.random.fork_rng([]), loading(type(model).__name__):
        peft.inject_adapter_in_model(config, model, ADAPTER)
    # PEFT rounds an adapter to its layer's type, which depends on where that layer is kept.
    generator = torch.Generator().manual_seed(seed % _SEEDS)
    for name, weight in adapter_tensors(model).items():
        weight.data = torch.zeros(weight.shape, dtype=torch.float32, device="cpu")
        if name.endswith("lora_A.weight"):
            bound = 1 / math.sqrt(weight.shape[1])  # as `nn.Linear` starts
            weight.data.uniform_(-bound, bound, generator=generator)
    return config


def adapter_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the adapters' weights, by their names in PEFT's files."""
    return {
        f"base_model.model.{name.replace(f'.{ADAPTER}.', '.')}": weight
        for name, weight in model.named_parameters()
        if ".lora_" in name
    }


def _is_uncalled(model: nn.Module, name: str) -> bool:
    owner, _, last = name.rpartition(".")
    return last in _UNCALLED_IN_A_MIXER and hasattr(model.get_submodule(owner), "A_log")
