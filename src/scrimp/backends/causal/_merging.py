"""A loaded model's weights with its adapters added in, a few rows at a time."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from scrimp.backends.huggingface._model import ADAPTER
from scrimp.backends.huggingface._tensors import is_adapter, plain_name
from scrimp.memory._sizes import MIB
from scrimp.train_step import Offloader

_WINDOW_ELEMENTS = MIB


class MergedWeights:
    """The tensors that transformers would save. A tied one is there under its first name only."""

    def __init__(self, offloader: Offloader) -> None:
        model = offloader.module
        offloader.begin()
        self._store = offloader.store
        saved = set(model.state_dict())
        self._tensors = {
            plain_name(name): tensor
            for name, tensor in chain(model.named_parameters(), model.named_buffers())
            if name in saved and not is_adapter(name)
        }
        self._layers: dict[str, Any] = {
            f"{name}.weight": module
            for name, module in model.named_modules()
            if hasattr(module, "lora_A")
        }
        self.shapes = {name: tuple(tensor.shape) for name, tensor in self._tensors.items()}

    def dtype_of(self, name: str, wanted: torch.dtype) -> torch.dtype:
        """Return the type to store a tensor in. Only those of real numbers can change theirs."""
        tensor = self._tensors[name]
        return wanted if tensor.is_floating_point() else tensor.dtype

    def rows(self, name: str, start: int, stop: int) -> NDArray[np.float32]:
        return self._rows(name, slice(start, stop)).float().numpy()

    def windows(self, name: str, dtype: torch.dtype) -> Iterator[Tensor]:
        """Yield all of a tensor's values in order."""
        tensor = self._tensors[name].detach()
        if name not in self._layers:
            flat = tensor.reshape(-1)
            for start in range(0, len(flat), _WINDOW_ELEMENTS):
                yield self._store.on_host(flat[start : start + _WINDOW_ELEMENTS]).to(dtype)
            return
        size = max(1, _WINDOW_ELEMENTS // tensor.shape[1])
        for start in range(0, len(tensor), size):
            yield self._rows(name, slice(start, start + size)).to(dtype)

    def _rows(self, name: str, rows: slice) -> Tensor:
        values = self._store.on_host(self._tensors[name].detach()[rows])
        layer = self._layers.get(name)
        if layer is None:
            return values
        down = self._store.on_host(layer.lora_A[ADAPTER].weight.detach())
        up = self._store.on_host(layer.lora_B[ADAPTER].weight.detach())
        # GPT-2 and its like keep a weight with its inputs first.
        left, right = (down.T, up.T) if layer.fan_in_fan_out else (up, down)
        return values.float().addmm_(left[rows], right, alpha=layer.scaling[ADAPTER])
