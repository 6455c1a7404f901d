"""From a spec to its architecture's model, footprint and decoder."""

import torch

from scrimp.nn._compute import Compute
from scrimp.nn._weights import Weights
from scrimp.plan._footprint import Footprint
from scrimp.sparse._shard import Shard
from scrimp.text._vocabulary import Ids
from scrimp.translation._model import Model
from scrimp.translation._search import Decoder
from scrimp.translation._spec import Spec
from scrimp.translation.recurrent._decoding import RecurrentDecoding
from scrimp.translation.recurrent._footprint import RecurrentFootprint
from scrimp.translation.recurrent._model import Recurrent
from scrimp.translation.recurrent._spec import RecurrentSpec
from scrimp.translation.transformer._decoding import Decoding
from scrimp.translation.transformer._footprint import TransformerFootprint
from scrimp.translation.transformer._model import Transformer
from scrimp.translation.transformer._spec import TransformerSpec


def build_model(
    spec: Spec,
    device: torch.device,
    dtype: torch.dtype,
    *,
    trainable: bool,
    shards: dict[str, Shard] | None = None,
) -> Model:
    """Its weights are allocated but not yet filled."""
    weights = Weights(
        spec.shapes, device, dtype, trainable=trainable, narrowed=spec.narrowed, shards=shards or {}
    )
    if isinstance(spec, RecurrentSpec):
        return Recurrent(spec, weights)
    assert isinstance(spec, TransformerSpec)
    return Transformer(spec, weights)


def footprint_of(spec: Spec, dtype: torch.dtype) -> Footprint:
    if isinstance(spec, RecurrentSpec):
        return RecurrentFootprint(spec, dtype.itemsize)
    assert isinstance(spec, TransformerSpec)
    return TransformerFootprint(spec, dtype.itemsize)


def start_decoding(
    model: Model, sources: list[Ids], beam: int, steps: int, compute: Compute
) -> Decoder:
    if isinstance(model, Recurrent):
        return RecurrentDecoding(model, sources, beam, compute)
    assert isinstance(model, Transformer)
    return Decoding(model, sources, beam, steps, compute)
