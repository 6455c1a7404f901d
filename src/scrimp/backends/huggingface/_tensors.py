"""Filling and saving a model's tensors a slice at a time, wherever each one is kept."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from scrimp.backends.huggingface._model import ADAPTER
from scrimp.checkpoint._saving import Saved
from scrimp.distributed._group import Ranks
from scrimp.memory._devices import get_device
from scrimp.memory._windows import Offloaded
from scrimp.memory.storage._store import Store

_HOST = torch.device("cpu")


class _Stored(Offloaded):
    """A tensor's values on the host, with those of a LoRA layer's adapter added if it is given."""

    def __init__(self, tensor: Tensor, store: Store, lora: Any = None) -> None:
        super().__init__(tensor.numel(), tensor.dtype, _HOST)
        self._tensor = tensor.detach()
        self._store = store
        self._lora = lora

    def windows(self, changing: bool) -> Iterator[Tensor]:
        store = self._store
        lora = self._lora
        flat = self._tensor.view(-1)
        store.finish()
        if lora:
            down = store.on_host(lora.lora_A[ADAPTER].weight.detach())
            up = store.on_host(lora.lora_B[ADAPTER].weight.detach())
        for part in store.slices(self._tensor):
            window = store.on_host(flat[part])
            if lora:
                width = down.shape[1]
                rows = slice(part.start // width, part.stop // width)
                window.view(-1, width).addmm_(up[rows], down, alpha=lora.scaling[ADAPTER])
            yield window
            if changing:
                store.write(flat[part], window)


def saved(name: str, tensor: Tensor, store: Store) -> Saved:
    return Saved({name: tuple(tensor.shape)}, _Stored(tensor, store))


def plain_name(name: str) -> str:
    """Return the name that a weight has in a model without LoRA."""
    return name.replace(".base_layer.", ".")


def is_adapter(name: str) -> bool:
    return ".lora_" in name


def all_tensors(model: nn.Module) -> dict[str, Tensor]:
    named = chain(model.named_parameters(), model.named_buffers())
    return {plain_name(name): tensor for name, tensor in named}


def merged_weights(model: nn.Module, store: Store) -> list[Saved]:
    """Return the tensors that transformers loads, with any adapters merged into them."""
    kept = set(map(plain_name, model.state_dict()))
    loras = {
        f"{name}.weight": module
        for name, module in model.named_modules()
        if hasattr(module, "lora_A")
    }
    return [
        Saved({name: tuple(tensor.shape)}, _Stored(tensor, store, loras.get(name)))
        for name, tensor in all_tensors(model).items()
        if name in kept and not is_adapter(name)
    ]


def fill_with_zeros(tensor: Tensor, store: Store) -> Tensor:
    parts = store.slices(tensor)
    longest = parts[0].stop if parts else 0
    zeros = torch.zeros(longest, device=_HOST)
    for part in parts:
        store.write(tensor.view(-1)[part], zeros[: part.stop - part.start])
    return tensor


def copy_weights(model: nn.Module, store: Store, source: nn.Module | None, ranks: Ranks) -> None:
    """Copy rank 0's `source` into every rank's model. Rows that it lacks become zeros."""
    theirs: dict[str, Tensor] = {}
    if source:  # under every name, as a config may keep apart what its files hold once
        named = chain(source.named_parameters(remove_duplicate=False), source.named_buffers())
        theirs = {name: tensor.detach().reshape(-1) for name, tensor in named}
    reader = Store(get_device("cpu"), None)
    with reader.checkpoints.including(theirs.values()):
        for name, tensor in all_tensors(model).items():
            if is_adapter(name):
                continue
            for part in store.slices(tensor):
                window = torch.zeros(part.stop - part.start, device=_HOST)
                if source and part.start < len(theirs[name]):
                    values = theirs[name][part]
                    window[: len(values)] = reader.on_host(values)
                ranks.broadcast_(window)
                store.write(tensor.detach().view(-1)[part], window)


def start_rows(table: Tensor, store: Store, new: list[int], like: list[int], seed: int) -> None:
    """Start the rows `new` near the mean of the rows `like`, with noise to tell them apart."""
    table = table.detach()
    generator = torch.Generator().manual_seed(seed)
    rows = torch.stack([store.on_host(table[row]) for row in like])
    mean = rows.mean(0)
    spread = rows.std(0, correction=0)
    for row in new:
        noise = torch.randn(len(mean), generator=generator, device=_HOST)
        store.write(table[row], mean + noise * spread / 2)
