"""Factories that build the model, footprint and decoder of a spec's architecture."""

import torch

from scrimp.models._model import Model
from scrimp.models._spec import Spec
from scrimp.models.recurrent._decoding import RecurrentDecoding
from scrimp.models.recurrent._footprint import RecurrentFootprint
from scrimp.models.recurrent._model import Recurrent
from scrimp.models.recurrent._spec import RecurrentSpec
from scrimp.models.transformer._arena_decoding import ArenaDecoding
from scrimp.models.transformer._footprint import TransformerFootprint
from scrimp.models.transformer._model import Transformer
from scrimp.models.transformer._spec import TransformerSpec
from scrimp.ops._compute import Compute
from scrimp.ops._weights import Weights
from scrimp.ops.compiled._fused import FusedKernels
from scrimp.planner._footprint import Footprint
from scrimp.search._beam_search import Decoder
from scrimp.sparse._shard import Shard
from scrimp.text._tokenizer import Ids


def build_model(
    spec: Spec,
    device: torch.device,
    dtype: torch.dtype,
    *,
    trainable: bool,
    shards: dict[str, Shard] | None = None,
) -> Model:
    """Build the model of `spec`, with its weights allocated but not initialised."""
    shards = shards or {}
    weights = Weights(spec.shapes, device, dtype, spec.mixed_precision, shards, trainable=trainable)
    if isinstance(spec, RecurrentSpec):
        return Recurrent(spec, weights)
    assert isinstance(spec, TransformerSpec)
    return Transformer(spec, weights)


def footprint_of(spec: Spec, dtype: torch.dtype, kernels: FusedKernels | None = None) -> Footprint:
    """Return the memory formulas of the model of `spec`."""
    if isinstance(spec, RecurrentSpec):
        return RecurrentFootprint(spec, dtype.itemsize)
    assert isinstance(spec, TransformerSpec)
    return TransformerFootprint(spec, dtype.itemsize, kernels.threads if kernels else 0)


def start_decoding(
    model: Model, sources: list[Ids], beam: int, steps: int, compute: Compute
) -> Decoder:
    """Encode `sources`, and return a decoder for a beam search of at most `steps` steps."""
    if isinstance(model, Recurrent):
        return RecurrentDecoding(model, sources, beam, compute)
    assert isinstance(model, Transformer)
    return ArenaDecoding(model, sources, beam, steps, compute)
