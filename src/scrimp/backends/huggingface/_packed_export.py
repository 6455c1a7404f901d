"""`scrimp export --format packed` for a pretrained model, with all the languages that it has."""

import torch
from torch import Tensor

from scrimp.backends._export_folder import claimed
from scrimp.backends._exporting import ExportRequest
from scrimp.backends.compiled._weights import Tensors
from scrimp.backends.huggingface._model import (
    loaded,
    loading,
    scratch_folder,
    skeleton,
)
from scrimp.backends.huggingface._modules import Parts
from scrimp.backends.huggingface._packing import small_tensors, with_ties
from scrimp.backends.huggingface._saved_model import SavedModel
from scrimp.backends.huggingface.tokenizing._packing import COPY_BYTES, packed_tokenizer
from scrimp.backends.packed._folder import CLAIMED_FILES, Manifest
from scrimp.backends.packed._writing import USAGE, WRITING_BYTES, write_packed
from scrimp.errors import InputError
from scrimp.memory._allocator import trim_heap
from scrimp.memory._devices import get_device
from scrimp.memory.storage._store import Store
from scrimp.models.transformer._compiled_model import can_search_compiled

_POSITION_TABLES = 4  # one for each stack, in the model and as it is written


def export_packed(saved: SavedModel, max_len: int, request: ExportRequest) -> str:
    tokenizer = saved.tokenizer
    directions = saved.directions
    if request.source or request.target:
        directions = [saved.direction(request.source, request.target, ("--from", "--to"))]
    with loading(saved.source):  # a config with impossible sizes fails here
        is_supported = can_search_compiled(tokenizer.family.network(tokenizer.config))
    if not is_supported:
        raise InputError(
            f"scrimp's compiled kernels lack the activation or the sizes of {saved.source}, so it "
            "cannot be packed. Use --format huggingface."
        )
    with claimed(request.out, saved.source.folder, CLAIMED_FILES) as out:
        scratch = scratch_folder(request.out)
        skeleton(tokenizer.config, saved.source)  # loads the model's code, which is then measured
        weights = saved.weights_to_convert(request, _working_bytes(saved), scratch)
        text, files = packed_tokenizer(tokenizer)
        trim_heap()  # of the copy that was checked

        model = loaded(saved.source, scratch)
        parts = Parts(model)
        store = Store(get_device("cpu"), None)
        with store.checkpoints.including(weight.detach() for weight in model.parameters()):
            network, arrays = small_tensors(with_ties(model), parts, tokenizer, store)
            shapes = {name: array.shape for name, array in arrays.items()}
            shapes |= {name: tuple(parts[name].shape) for name in network.matrices}

            def rows(name: str, span: slice) -> Tensor:
                if name in arrays:
                    return torch.from_numpy(arrays[name][span])
                return store.read(parts[name].detach()[span])

            manifest = Manifest(
                directions=directions,
                networks=[network],
                tensors=Tensors(shapes, frozenset(network.matrices), request.int8),
                max_len=max_len,
                statistics=saved.statistics(),
                text=text,
            )
            with out.replacing() as staging:
                write_packed(staging, manifest, rows, files)
                weights.require_unchanged()
    saved.warn_of_no_prefix()
    return USAGE


def _working_bytes(saved: SavedModel) -> int:
    config = saved.tokenizer.config
    table = 4 * (saved.source.positions or 0) * int(config.d_model)
    return COPY_BYTES * len(saved.tokenizer) + _POSITION_TABLES * table + WRITING_BYTES
