"""A model's weights and settings, in the files that transformers and PEFT read."""

import copy
from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from scrimp.checkpoint._dtypes import is_storable
from scrimp.checkpoint._tensor_file import Entry, Layout, layout_of, read_metadata
from scrimp.errors import InputError
from scrimp.memory.storage._store import Store
from scrimp.train_step._hugging_face import is_hugging_face
from scrimp.train_step.saving._description import require_same_config
from scrimp.train_step.saving._tensors import entry_of, write_in_slices
from scrimp.utils._files import write_whole

_WAY_OUT = "Build the model as it was when it was saved, with the same dtype."


class WeightsFile:
    """The safetensors file of a model in `folder`. For a PEFT model it holds the adapter alone."""

    def __init__(self, module: nn.Module, folder: Path, store: Store) -> None:
        self._model: Any = getattr(module, "_orig_mod", module)  # without torch.compile's prefix
        self._store = store
        self._is_peft = hasattr(type(self._model), "active_peft_config")
        self._state = self._model.state_dict()
        if self._is_peft:
            import peft

            self.path = folder / "adapter_model.safetensors"
            adapter = self._model.active_adapter
            state = peft.get_peft_model_state_dict(self._model, self._state, adapter)
        else:
            self.path = folder / "model.safetensors"
            state = self._state
        self._tensors = {name: value for name, value in state.items() if _belongs(name, value)}

    def left_out(self) -> dict[str, Any]:
        """Return the part of the model's state that can change, and is not in this file."""
        inside = set(map(_identity, self._tensors.values()))
        weights = self._model.named_parameters(remove_duplicate=False)
        frozen = {name for name, weight in weights if not weight.requires_grad}
        return {
            name: value
            for name, value in self._state.items()
            if name not in self._tensors and name not in frozen
            if not isinstance(value, Tensor) or _identity(value) not in inside
        }

    def write(self, metadata: Mapping[str, Any]) -> None:
        """Write the model's settings, and then replace the weights atomically."""
        for name, text in self._settings().items():
            write_whole(self.path.with_name(name), text.encode())
        write_in_slices(self.path, self._untied(), self._store, metadata)

    def verify(self) -> dict[str, Any]:
        """Return the file's metadata. Raise `InputError` unless it is whole and fits the model."""
        if not self.path.is_file():
            raise InputError(f"There is no {self.path}. Give a folder that scrimp has saved.")
        metadata = read_metadata(self.path)
        found = layout_of(self.path)
        wanted = {name: entry_of(tensor) for name, tensor in self._tensors.items()}
        for name in (*found, *self._missing(found)):
            if found.get(name) != wanted.get(name):
                raise InputError(
                    f"{self.path} does not match the model: for {name!r} it has "
                    f"{_shown(found.get(name))}, not {_shown(wanted.get(name))}. {_WAY_OUT}"
                )
        return metadata

    def verify_settings(self) -> None:
        """Raise `InputError` if the folder's config is of another model with the same shapes."""
        for name, text in self._settings().items():
            if name != "generation_config.json":
                require_same_config(self.path.with_name(name), text)

    def read(self) -> None:
        """Copy a verified file into the model's tensors, where they were when this was made."""
        own = set(map(_identity, chain(self._model.parameters(), self._model.buffers())))
        with safe_open(self.path, "pt") as file:
            saved = {name: file.get_tensor(name) for name in file.offset_keys()}
        with self._store.checkpoints.including(saved.values()):
            for name, values in saved.items():
                target = self._tensors[name]
                if target.is_contiguous():
                    self._store.copy(target, values)
                else:
                    target.copy_(values)
                if _identity(target) not in own:  # a hook of `state_dict` has made a copy
                    self._model.load_state_dict({name: target}, strict=False)

    def read_left_out(self, state: dict[str, Any]) -> None:
        if state:
            self._model.load_state_dict(state, strict=False)

    def _missing(self, found: Layout) -> list[str]:
        """Return the tensors that a file ought to have, and has under none of their names."""
        covered = {_identity(self._tensors[name]) for name in found if name in self._tensors}
        optional = getattr(self._model, "_keys_to_ignore_on_save", None) or ()
        return [
            name
            for name, tensor in self._tensors.items()
            if _identity(tensor) not in covered and name not in optional
        ]

    def _untied(self) -> dict[str, Tensor]:
        """Leave out the second name of a tied weight, if loading will tie it again."""
        tied = getattr(self._model, "all_tied_weights_keys", None)
        kept = {}
        seen = set()
        for name in sorted(self._tensors, key=lambda name: name in (tied or ())):
            tensor = self._tensors[name]
            # transformers ties only the names that it lists. Any other model is built tied.
            is_tied_on_load = tied is None or name in tied
            if _identity(tensor) not in seen or not is_tied_on_load:
                kept[name] = tensor
            seen.add(_identity(tensor))
        return kept

    def _settings(self) -> dict[str, str]:
        """Return the text of each JSON file that goes with the weights."""
        model = self._model
        if self._is_peft:
            with TemporaryDirectory() as folder:
                model.active_peft_config.save_pretrained(folder)
                return {path.name: path.read_text("utf-8") for path in Path(folder).iterdir()}
        if not is_hugging_face(model):
            return {}
        config = copy.deepcopy(model.config)
        config.dtype = model.dtype
        config.architectures = [type(model).__name__]
        files = {"config.json": config.to_json_string()}
        if model.can_generate():
            files["generation_config.json"] = model.generation_config.to_json_string()
        return files


def _belongs(name: str, value: object) -> bool:
    """Return whether an entry of a state dict goes in the weights' file."""
    if not isinstance(value, Tensor) or name.endswith("_extra_state"):
        return False
    return value.layout == torch.strided and is_storable(value.dtype)


def _shown(entry: Entry | None) -> str:
    if entry is None:
        return "nothing"
    dtype, shape = entry
    return str((dtype, list(shape)))


def _identity(tensor: Tensor) -> object:
    """Return what all the names of one tensor have in common."""
    if tensor.layout != torch.strided or not tensor.numel():
        return id(tensor)
    return tensor.data_ptr(), tensor.shape, tensor.stride()
