"""Exporting a model without the stale head in its files, which transformers would use."""

from pathlib import Path

from scrimp.backends._exporting import ExportRequest
from scrimp.backends.huggingface._model import (
    load,
    loading,
    scratch_folder,
    whole_load_bytes,
)
from scrimp.backends.huggingface._pretrained import Pretrained
from scrimp.backends.huggingface._tensors import merged_weights
from scrimp.backends.huggingface._ties import HEAD, Contents, is_head_tied
from scrimp.checkpoint._saving import save
from scrimp.distributed._group import ALONE
from scrimp.memory._devices import get_device
from scrimp.memory.storage._store import Store

_SLICES = 8  # that comparing or saving holds at once
_FLOAT = 4  # bytes


def write_if_head_is_stale(source: Pretrained, request: ExportRequest, folder: Path) -> bool:
    """Write the weights to `folder` as scrimp ties them, unless a copy of their files will do."""
    with loading(source):
        contents = Contents.of(source.weight_files())
    has_foreign_head = HEAD in contents.names and not contents.is_from_scrimp
    if not has_foreign_head or not is_head_tied(source.config):
        return False
    scratch = scratch_folder(request.out)
    store = Store(get_device("cpu"), None)
    slices = _SLICES * _FLOAT * store.device.profile.slice_elements
    request.require_room(slices + whole_load_bytes(source, scratch))
    model, had_stale_head = load(source, scratch)
    if had_stale_head:
        with store.checkpoints.including(weight.detach() for weight in model.parameters()):
            save(folder / "model.safetensors", merged_weights(model, store), {}, ALONE)
    return had_stale_head
