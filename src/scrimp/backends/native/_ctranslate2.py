"""`scrimp export`: one direction of a Transformer, as a CTranslate2 model."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from scrimp.backends._export_folder import NATIVE_FILES, ExportFolder, claimed
from scrimp.backends._exporting import (
    NEVER,
    ExportRequest,
    ctranslate2_specs,
    in_int8,
    int8_scales,
)
from scrimp.backends.huggingface._pretrained import MARK
from scrimp.checkpoint._saving import load
from scrimp.distributed._group import ALONE
from scrimp.errors import InputError
from scrimp.memory._allocator import tune_allocator
from scrimp.models._architectures import build_model
from scrimp.models._spec import LANGUAGE_TAG, Half
from scrimp.models.transformer._model import Transformer
from scrimp.runs._folder import FOREIGN_FILE, RunFolder
from scrimp.settings._directions import pick_direction
from scrimp.settings._resolve import ResolvedRun
from scrimp.text._sources import Direction
from scrimp.text._vocabulary import Vocabulary

_TOKEN_BYTES = 500  # of the lists of subwords, and of their JSON


def export_ctranslate2(run: ResolvedRun, folder: RunFolder, request: ExportRequest) -> str:
    config, known = run.config, run.objectives.directions
    direction = pick_direction(known, request.source, request.target, ("--from", "--to"))
    if request.format != "ctranslate2":
        raise InputError(
            f"{folder.path} did not start from a Hugging Face model, so transformers has no class "
            "for it. Use --format ctranslate2."
        )
    if config.arch != "transformer":
        raise InputError(
            f"{folder.path} cannot be exported: its --arch is {config.arch}, and CTranslate2 runs "
            "only Transformers. Serve it with scrimp.Translator, or train with --arch transformer."
        )
    with claimed(request.out, folder.path, NATIVE_FILES) as out:
        _write(run, folder, direction, request, out)
    return f"Split text into subwords with {request.out / 'vocab.model'}."


def _write(
    run: ResolvedRun,
    folder: RunFolder,
    direction: Direction,
    request: ExportRequest,
    out: ExportFolder,
) -> None:
    specs = ctranslate2_specs()
    folder.model_metadata()  # checks the file
    subwords = Vocabulary.read_model(folder.vocab)
    vocabulary = Vocabulary(subwords, run.text.tokens)
    spec = run.spec(len(vocabulary)).toward(direction)
    # Besides the weights: their 8-bit copies, the tagged embedding and two temporaries.
    sizes = [4 * math.prod(shape) for shape in spec.shapes.values()]
    tune_allocator()
    request.require_room(5 * sum(sizes) // 4 + 4 * max(sizes) + _TOKEN_BYTES * len(vocabulary))
    model = build_model(spec, torch.device("cpu"), torch.float32, trainable=False)
    assert isinstance(model, Transformer)
    load(folder.model, model.weights.saved(), ALONE, FOREIGN_FILE)

    layers = spec.encoder_layers, spec.decoder_layers
    theirs = specs.TransformerSpec.from_config(layers, model.spec.heads)
    _fill(theirs, model, vocabulary, int8=request.int8)
    theirs.config.add_attribute(MARK, list(direction))
    theirs.validate()
    theirs.optimize()  # stores tied weights once
    with out.replacing() as staging:
        theirs.save(str(staging))
        (staging / "vocab.model").write_bytes(subwords)


def _fill(theirs: Any, model: Transformer, vocabulary: Vocabulary, *, int8: bool) -> None:
    """Copy the model's weights and vocabulary into the CTranslate2 spec `theirs`."""
    spec = model.spec

    def weight(role: str) -> NDArray[np.float32]:
        return model.weights[spec.stored(role)].value.numpy()

    def fill_matrix(layer: Any, matrix: NDArray[np.float32]) -> None:
        layer.weight = matrix
        if int8:
            layer.weight, layer.weight_scale = in_int8(matrix), int8_scales(matrix)

    def fill_norm(norm: Any, owner: str) -> None:
        norm.gamma, norm.beta = weight(f"{owner}.norm.scale"), weight(f"{owner}.norm.shift")

    sides: tuple[Half, ...] = "encoder", "decoder"
    for side in sides:
        tower = getattr(theirs, side)
        tower.position_encodings.encodings = model.sinusoids.numpy()
        fill_norm(tower.layer_norm, side)
        for name, kind in spec.blocks(side):
            layer = tower.layer[spec.layer_of(f"{name}.input")[1]]
            if kind == "feed_forward":
                block, linears = layer.ffn, [layer.ffn.linear_0, layer.ffn.linear_1]
            else:
                block = layer.self_attention if kind == "self_attention" else layer.attention
                linears = block.linear
            fill_norm(block.layer_norm, name)
            roles = (f"{name}.{part}" for part in ("input", "memory", "output"))
            for linear, role in zip(linears, filter(spec.roles.get, roles), strict=True):
                fill_matrix(linear, weight(role))

    tag = weight(LANGUAGE_TAG) if LANGUAGE_TAG in spec.roles else np.float32(0)
    fill_matrix(theirs.encoder.embeddings[0], weight("tables.source"))
    fill_matrix(theirs.decoder.embeddings, weight("tables.target") + tag)
    fill_matrix(theirs.decoder.projection, weight("tables.output"))
    theirs.decoder.projection.bias = bias = np.zeros(len(vocabulary), np.float32)
    bias[vocabulary.banned_ids()] = NEVER

    tokens = list(map(vocabulary.subword, range(len(vocabulary))))
    theirs.register_source_vocabulary(tokens)
    theirs.register_target_vocabulary(tokens)
    config = theirs.config
    config.eos_token = config.decoder_start_token = tokens[vocabulary.end]
    config.unk_token, config.bos_token = tokens[vocabulary.unknown], tokens[vocabulary.blank]
    config.add_source_eos, config.layer_norm_epsilon = True, 1e-5
