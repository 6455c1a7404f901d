"""A `Network` in the form that the compiled search reads, and which networks that can run."""

import ctypes
from collections.abc import Callable

from scrimp.models._network import (
    AbsolutePositions,
    Attention,
    FeedForward,
    Linear,
    Network,
    Norm,
    Stack,
)
from scrimp.ops._geometry import NORM_EPSILON

AddressOf = Callable[[str], int | None]  # finds a vector or a packed matrix by its name


# These have the fields of the structs in csrc/transformer.h.
class _Block(ctypes.Structure):
    _fields_ = (
        ("scale", ctypes.c_void_p),
        ("shift", ctypes.c_void_p),
        ("input", ctypes.c_void_p),
        ("output", ctypes.c_void_p),
        ("memory", ctypes.c_void_p),
    )


class _Tower(ctypes.Structure):
    _fields_ = (
        ("embedding", ctypes.c_void_p),
        ("tag", ctypes.c_void_p),
        ("scale", ctypes.c_void_p),
        ("shift", ctypes.c_void_p),
        ("layers", ctypes.c_int64),
        ("blocks", ctypes.POINTER(_Block)),
    )


class CompiledModel(ctypes.Structure):
    _fields_ = (
        ("dim", ctypes.c_int64),
        ("ffn", ctypes.c_int64),
        ("heads", ctypes.c_int64),
        ("sinusoids", ctypes.c_void_p),
        ("encoder", _Tower),
        ("decoder", _Tower),
        ("projection", ctypes.c_void_p),
    )


def can_search_compiled(network: Network) -> bool:
    """Return whether csrc/transformer.h computes what `network` describes."""
    encoder = network.encoder
    decoder = network.decoder
    # It has one set of sizes and one table of positions for both stacks.
    are_alike = (
        encoder.ffn == decoder.ffn
        and encoder.heads == decoder.heads
        and encoder.positions == decoder.positions
    )
    has_its_norms = (
        network.is_pre_norm
        and network.norm_kind == "layer"
        and network.norm_epsilon == NORM_EPSILON
    )
    has_plain_head = network.head.bias is None and network.output_scale == 1
    return (
        are_alike
        and has_its_norms
        and has_plain_head
        and network.activation == "relu"
        and _is_plain_stack(encoder)
        and _is_plain_stack(decoder)
    )


def compiled_model(network: Network, address_of: AddressOf) -> CompiledModel:
    assert can_search_compiled(network)
    decoder = network.decoder
    return CompiledModel(
        dim=decoder.dim,
        ffn=decoder.ffn,
        heads=decoder.heads,
        sinusoids=address_of(decoder.positions.table),
        encoder=_tower(network.encoder, address_of),
        decoder=_tower(decoder, address_of),
        projection=address_of(network.head.weight),
    )


def _is_plain_stack(stack: Stack) -> bool:
    has_plain_embedding = (
        stack.positions == AbsolutePositions(table=stack.positions.table)
        and stack.embedding_scale == stack.dim**0.5
        and stack.embedding_norm is None
    )
    has_usual_heads = (
        stack.attention_width == stack.dim and stack.query_scale == stack.head_size**-0.5
    )
    blocks = (block for layer in stack.layers for block in layer.blocks)
    return has_plain_embedding and has_usual_heads and all(map(_is_plain_block, blocks))


def _is_plain_block(block: Attention | FeedForward) -> bool:
    """Return whether a block has one matrix for each of its inputs, and no bias."""
    linears: tuple[Linear, ...]
    if isinstance(block, Attention):
        is_fused = len(block.inputs) == 1 and len(block.memory) <= 1
        linears = (*block.inputs, *block.memory, block.output)
    else:
        is_fused = block.gated is None
        linears = block.input, block.output
    return is_fused and all(linear.bias is None for linear in linears)


def _tower(stack: Stack, address_of: AddressOf) -> _Tower:
    assert stack.final_norm is not None
    blocks = [_block(block, address_of) for layer in stack.layers for block in layer.blocks]
    return _Tower(
        embedding=address_of(stack.embedding),
        tag=address_of(stack.tag) if stack.tag else None,
        **_norm(stack.final_norm, address_of),
        layers=len(stack.layers),
        blocks=(_Block * len(blocks))(*blocks),
    )


def _block(block: Attention | FeedForward, address_of: AddressOf) -> _Block:
    fields = _Block(**_norm(block.norm, address_of), output=address_of(block.output.weight))
    if isinstance(block, FeedForward):
        fields.input = address_of(block.input.weight)
        return fields
    fields.input = address_of(block.inputs[0].weight)
    if block.memory:
        fields.memory = address_of(block.memory[0].weight)
    return fields


def _norm(norm: Norm, address_of: AddressOf) -> dict[str, int | None]:
    assert norm.shift is not None
    return {"scale": address_of(norm.scale), "shift": address_of(norm.shift)}
