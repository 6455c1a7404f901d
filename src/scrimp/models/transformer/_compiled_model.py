"""A `Network` in the form that the compiled search reads, and which networks that can run."""

import ctypes
from collections.abc import Mapping
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from scrimp.models._network import (
    AbsolutePositions,
    Attention,
    FeedForward,
    Linear,
    Network,
    Norm,
    Stack,
)
from scrimp.ops.compiled._packed import Floats, MatrixFields, PackedMatrix, pointer

# By the names in a `Network`. The table of relative positions is as `distances` in `Tower` says.
Weights = Mapping[str, Floats | PackedMatrix]


class _Activation(IntEnum):
    RELU = 0
    GELU = 1
    GELU_TANH = 2
    SWISH = 3


_ACTIVATIONS = {
    "relu": _Activation.RELU,
    "gelu": _Activation.GELU,
    "gelu_new": _Activation.GELU_TANH,
    "gelu_pytorch_tanh": _Activation.GELU_TANH,
    "silu": _Activation.SWISH,
    "swish": _Activation.SWISH,
}
_NO_TOKEN = -1


# These have the fields of the structs in csrc/transformer.h.
class _Norm(ctypes.Structure):
    _fields_ = (("scale", ctypes.c_void_p), ("shift", ctypes.c_void_p))


class _Block(ctypes.Structure):
    _fields_ = (
        ("norm", _Norm),
        ("inputs", MatrixFields * 3),
        ("memory", MatrixFields * 2),
        ("output", MatrixFields),
    )


class _Tower(ctypes.Structure):
    _fields_ = (
        ("embedding", MatrixFields),
        ("tag", ctypes.c_void_p),
        ("positions", ctypes.c_void_p),
        ("padding_position", ctypes.c_void_p),
        ("distances", ctypes.c_void_p),
        ("padding", ctypes.c_int64),
        ("reach", ctypes.c_int64),
        ("heads", ctypes.c_int64),
        ("layers", ctypes.c_int64),
        ("embedding_scale", ctypes.c_float),
        ("query_scale", ctypes.c_float),
        ("embedding_norm", _Norm),
        ("final_norm", _Norm),
        ("blocks", ctypes.POINTER(_Block)),
    )


class CompiledModel(ctypes.Structure):
    _fields_ = (
        ("dim", ctypes.c_int64),
        ("width", ctypes.c_int64),
        ("widest_in", ctypes.c_int64),
        ("widest_out", ctypes.c_int64),
        ("activation", ctypes.c_int64),
        ("is_pre_norm", ctypes.c_int64),
        ("epsilon", ctypes.c_float),
        ("output_scale", ctypes.c_float),
        ("encoder", _Tower),
        ("decoder", _Tower),
        ("head", MatrixFields),
    )


class Sizes(NamedTuple):
    """What sets the size of a search's buffers. The fields are as in csrc/transformer.h."""

    dim: int
    width: int
    widest_in: int
    widest_out: int
    decoder_layers: int

    @staticmethod
    def of(network: Network) -> "Sizes":
        decoder = network.decoder
        width = decoder.attention_width
        ffn = max(network.encoder.ffn, decoder.ffn)
        is_gated = decoder.layers[0].feed_forward.gated is not None
        return Sizes(
            dim=decoder.dim,
            width=width,
            widest_in=max(decoder.dim, width, ffn),
            widest_out=max(3 * width, 2 * ffn if is_gated else ffn),
            decoder_layers=len(decoder.layers),
        )


def can_search_compiled(network: Network) -> bool:
    """Return whether csrc/transformer.h computes what `network` describes."""
    encoder = network.encoder
    decoder = network.decoder
    # The encoder's keys and values borrow the place of the decoder's.
    are_alike = (encoder.dim, encoder.attention_width) == (decoder.dim, decoder.attention_width)
    return are_alike and network.activation in _ACTIVATIONS


def compiled_model(network: Network, weights: Weights) -> CompiledModel:
    """The result points into `weights`, which must outlive it."""
    assert can_search_compiled(network)
    sizes = Sizes.of(network)
    return CompiledModel(
        dim=sizes.dim,
        width=sizes.width,
        widest_in=sizes.widest_in,
        widest_out=sizes.widest_out,
        activation=_ACTIVATIONS[network.activation],
        is_pre_norm=network.is_pre_norm,
        epsilon=network.norm_epsilon,
        output_scale=network.output_scale,
        encoder=_tower(network.encoder, weights),
        decoder=_tower(network.decoder, weights),
        head=_linear(network.head, weights),
    )


def position_count(stack: Stack, weights: Weights) -> float:
    """Return how many positions a stack can take."""
    positions = stack.positions
    if isinstance(positions, AbsolutePositions):
        return len(weights[positions.table]) - positions.first
    return float("inf")


def _tower(stack: Stack, weights: Weights) -> _Tower:
    blocks = [_block(block, weights) for block in stack.blocks]
    tower = _Tower(
        embedding=_matrix(stack.embedding, weights).fields(),
        tag=pointer(_array(stack.tag, weights)),
        padding=_NO_TOKEN,
        heads=stack.heads,
        layers=len(stack.layers),
        embedding_scale=stack.embedding_scale,
        query_scale=stack.query_scale,
        embedding_norm=_norm(stack.embedding_norm, weights),
        final_norm=_norm(stack.final_norm, weights),
        blocks=(_Block * len(blocks))(*blocks),
    )
    positions = stack.positions
    table = _array(positions.table, weights)
    assert table is not None
    if not isinstance(positions, AbsolutePositions):
        assert table.shape == (stack.heads, 2 * positions.max_distance + 1)
        tower.distances = pointer(table)
        tower.reach = positions.max_distance
        return tower
    tower.positions = pointer(table[positions.first :])
    if positions.padding is not None:
        tower.padding = positions.padding
        tower.padding_position = pointer(table[positions.padding])
    return tower


def _block(block: Attention | FeedForward, weights: Weights) -> _Block:
    return _Block(
        norm=_norm(block.norm, weights),
        inputs=tuple(_linear(each, weights) for each in block.inputs),
        memory=tuple(_linear(each, weights) for each in block.memory),
        output=_linear(block.output, weights),
    )


def _linear(linear: Linear, weights: Weights) -> MatrixFields:
    matrix = _matrix(linear.weight, weights)
    assert (matrix.height, matrix.width) == (linear.outputs, linear.inputs)
    return matrix.fields(_array(linear.bias, weights))


def _norm(norm: Norm | None, weights: Weights) -> _Norm:
    """The kernels take one with no shift for an RMS norm."""
    if norm is None:
        return _Norm()
    return _Norm(pointer(_array(norm.scale, weights)), pointer(_array(norm.shift, weights)))


def _matrix(name: str, weights: Weights) -> PackedMatrix:
    matrix = weights[name]
    assert isinstance(matrix, PackedMatrix)
    return matrix


def _array(name: str | None, weights: Weights) -> Floats | None:
    array = weights[name] if name else None
    assert not isinstance(array, PackedMatrix)
    assert array is None or array.dtype == np.float32
    return array
