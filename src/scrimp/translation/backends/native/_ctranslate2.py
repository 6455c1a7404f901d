"""`scrimp export`: one direction of a Transformer, as a CTranslate2 model."""

import json
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from scrimp.checkpoint._saving import load
from scrimp.distributed._group import ALONE
from scrimp.errors import InputError
from scrimp.models._architectures import build_model
from scrimp.models._spec import LANGUAGE_TAG, Half
from scrimp.models.transformer._model import Transformer
from scrimp.text._sources import Direction
from scrimp.text._vocabulary import Vocabulary
from scrimp.translation.config._resolve import ResolvedRun
from scrimp.translation.run._folder import FOREIGN_FILE, RunFolder
from scrimp.utils._files import PARTIAL_SUFFIX, writing_to

_FILES = ("vocab.model", "shared_vocabulary.json", "model.bin", "config.json")
_MARK = "scrimp_direction"  # in config.json
_NEVER = -1e4  # the logit bias of banned tokens; within the range of fp16
# Without VNNI, x86 adds two products of a weight and an activation (0 to 255) in 16 signed bits.
# 2 × 255 × 64 is the most that fits, and larger weights make the sum saturate.
_LARGEST_INT8 = 64


def export_ctranslate2(
    run: ResolvedRun, folder: RunFolder, direction: Direction, out: Path, quantization: str
) -> None:
    config = run.config
    if config.arch != "transformer":
        raise InputError(
            f"{folder.path} cannot be exported: its --arch is {config.arch}, and CTranslate2 runs "
            "only Transformers. Serve it with scrimp.Translator, or train with --arch transformer."
        )
    _check_destination(out)
    try:
        from ctranslate2.specs import TransformerSpec
    except ImportError:
        raise InputError(
            "Exporting needs the ctranslate2 package. "
            "Install it, or scrimp's export extra: pip install ctranslate2"
        ) from None
    folder.model_metadata()  # checks the file
    vocabulary = Vocabulary(subwords := Vocabulary.read_model(folder.vocab), config.tokens)
    spec = run.spec(len(vocabulary)).toward(direction)
    model = build_model(spec, torch.device("cpu"), torch.float32, trainable=False)
    assert isinstance(model, Transformer)
    load(folder.model, model.weights.saved(), ALONE, FOREIGN_FILE)

    layers = spec.encoder_layers, spec.decoder_layers
    theirs = TransformerSpec.from_config(layers, model.spec.heads)
    _fill(theirs, model, vocabulary, int8=quantization == "int8")
    theirs.config.add_attribute(_MARK, list(direction))
    theirs.validate()
    theirs.optimize()  # stores tied weights once
    with writing_to(out):
        out.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(PARTIAL_SUFFIX, ".", out) as staging:
            theirs.save(staging)
            Path(staging, "vocab.model").write_bytes(subwords)
            for name in reversed(_FILES):
                Path(staging, name).replace(out / name)


def _check_destination(out: Path) -> None:
    """Refuse to overwrite files in `out` that are not from an earlier export."""
    with suppress(OSError, ValueError, TypeError):
        if _MARK in json.loads((out / "config.json").read_bytes()):
            return
    for path in (out / name for name in _FILES):
        if path.exists() or (out.exists() and not out.is_dir()):
            raise InputError(
                f"{path if path.exists() else out} is not from scrimp export, which would write "
                "there. Give another --out."
            )


def _fill(theirs: Any, model: Transformer, vocabulary: Vocabulary, *, int8: bool) -> None:
    """Copy the model's weights and vocabulary into the CTranslate2 spec `theirs`."""
    spec = model.spec

    def weight(role: str) -> NDArray[np.float32]:
        return model.weights[spec.stored(role)].value.numpy()

    def fill_matrix(layer: Any, matrix: NDArray[np.float32]) -> None:
        layer.weight = matrix
        if int8:
            layer.weight_scale = _LARGEST_INT8 / np.abs(matrix).max(1).clip(min=1e-20)
            layer.weight = np.rint(matrix * layer.weight_scale[:, None]).astype(np.int8)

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
    bias[vocabulary.banned_ids()] = _NEVER

    tokens = list(map(vocabulary.subword, range(len(vocabulary))))
    theirs.register_source_vocabulary(tokens)
    theirs.register_target_vocabulary(tokens)
    config = theirs.config
    config.eos_token = config.decoder_start_token = tokens[vocabulary.end]
    config.unk_token, config.bos_token = tokens[vocabulary.unknown], tokens[vocabulary.blank]
    config.add_source_eos, config.layer_norm_epsilon = True, 1e-5
