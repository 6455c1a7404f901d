"""`scrimp export` for scrimp's own Transformer."""

import numpy as np
import torch
from torch import Tensor

from scrimp.backends._export_folder import claimed
from scrimp.backends._exporting import ExportRequest
from scrimp.backends.compiled._model import SavedTransformer
from scrimp.backends.compiled._weights import Tensors
from scrimp.backends.native._ctranslate2 import export_ctranslate2
from scrimp.backends.native._saved_transformer import saved_transformer
from scrimp.backends.packed._folder import CLAIMED_FILES, Manifest
from scrimp.backends.packed._writing import USAGE, WRITING_BYTES, Rows, write_packed
from scrimp.checkpoint._tensor_file import TensorReader
from scrimp.errors import InputError
from scrimp.memory._allocator import tune_allocator
from scrimp.runs._folder import RunFolder
from scrimp.settings._resolve import ResolvedRun


def export(run: ResolvedRun, folder: RunFolder, request: ExportRequest) -> str:
    request = request.for_an_encoder_decoder(folder.path)
    if request.format == "huggingface":
        raise InputError(
            f"{folder.path} did not start from a Hugging Face model, so transformers has no class "
            "for it. Use --format ctranslate2 or packed."
        )
    if run.arch != "transformer":
        raise InputError(
            f"{folder.path} cannot be exported: its --arch is {run.arch}, and an export holds "
            "only Transformers. Serve it with scrimp.Translator, or train with --arch transformer."
        )
    if request.format == "packed":
        return _export_packed(run, folder, request)
    return export_ctranslate2(run, folder, request)


def _export_packed(run: ResolvedRun, folder: RunFolder, request: ExportRequest) -> str:
    """It has every direction, unless one is asked for."""
    model = saved_transformer(run, folder)
    directions = model.text.directions
    if request.source or request.target:
        directions = [model.text.direction(request.source, request.target, ("--from", "--to"))]
    networks = list(map(model.network, directions))
    matrices = frozenset(name for network in networks for name in network.matrices)
    used = matrices.union(*(network.vectors for network in networks))
    shapes = {name: shape for name, shape in model.tensors.shapes.items() if name in used}
    shapes |= {name: array.shape for name, array in model.computed.items()}
    manifest = Manifest(
        directions=directions,
        networks=networks,
        tensors=Tensors(shapes, matrices, request.int8),
        max_len=run.text.max_len,
        statistics=model.statistics,
        text={"tokens": run.text.tokens},
    )
    with claimed(request.out, folder.path, CLAIMED_FILES) as out:
        tune_allocator()
        request.require_room(4 * model.tensors.parameters + WRITING_BYTES)
        rows = _read(model)
        with out.replacing() as staging:
            write_packed(staging, manifest, rows, model.text.tokenizer.files())
    return USAGE


def _read(model: SavedTransformer) -> Rows:
    reader = TensorReader(model.file, model.tensors.layout, model.way_out, whole=True)
    arrays = dict(model.computed)
    for name, shape in model.tensors.shapes.items():
        arrays[name] = np.empty(shape, np.float32)
        reader.fill(arrays[name].reshape(-1).view(np.uint8))

    def rows(name: str, span: slice) -> Tensor:
        return torch.from_numpy(arrays[name][span])

    return rows
