"""A `Network` from JSON. The kernels trust its sizes, so they are checked as it is read."""

from typing import Any

from scrimp.backends.compiled._weights import Tensors
from scrimp.models._network import (
    AbsolutePositions,
    Attention,
    FeedForward,
    Layer,
    Linear,
    Network,
    Norm,
    RelativePositions,
    Stack,
)
from scrimp.models.transformer._compiled_model import can_search_compiled

Json = dict[str, Any]
_MOST_HEADS = 1024  # the kernels keep two numbers for each on the stack


def network_from(stored: Json, tensors: Tensors) -> Network:
    """Raise `KeyError`, `TypeError` or `ValueError` unless it is a network of these tensors."""
    parts: Json = {
        "encoder": _stack(stored["encoder"]),
        "decoder": _stack(stored["decoder"]),
        "head": Linear(**stored["head"]),
    }
    network = Network(**stored | parts)
    if not (_has_its_tensors(network, tensors) and _is_consistent(network, tensors)):
        raise ValueError("the sizes of its layers do not agree")
    return network


def _stack(stored: Json) -> Stack:
    kind = RelativePositions if "max_distance" in stored["positions"] else AbsolutePositions
    parts: Json = {
        "positions": kind(**stored["positions"]),
        "embedding_norm": _norm(stored["embedding_norm"]),
        "layers": tuple(map(_layer, stored["layers"])),
        "final_norm": _norm(stored["final_norm"]),
    }
    return Stack(**stored | parts)


def _layer(stored: Json) -> Layer:
    cross_attention = stored["cross_attention"]
    return Layer(
        _attention(stored["self_attention"]),
        _attention(cross_attention) if cross_attention else None,
        _feed_forward(stored["feed_forward"]),
    )


def _attention(stored: Json) -> Attention:
    return Attention(
        name=stored["name"],
        norm=Norm(**stored["norm"]),
        inputs=tuple(Linear(**each) for each in stored["inputs"]),
        memory=tuple(Linear(**each) for each in stored["memory"]),
        output=Linear(**stored["output"]),
    )


def _feed_forward(stored: Json) -> FeedForward:
    return FeedForward(
        name=stored["name"],
        norm=Norm(**stored["norm"]),
        input=Linear(**stored["input"]),
        activation=stored["activation"],
        gated=Linear(**stored["gated"]) if stored["gated"] else None,
        output=Linear(**stored["output"]),
    )


def _norm(stored: Json | None) -> Norm | None:
    return Norm(**stored) if stored else None


def _has_its_tensors(network: Network, tensors: Tensors) -> bool:
    shapes = tensors.shapes
    return (
        tensors.matrices.issuperset(network.matrices)
        and all(shapes[each.weight] == (each.outputs, each.inputs) for each in network.linears)
        and all(shapes[name] == (length,) for name, length in network.vectors.items())
        and all(_has_its_tables(stack, tensors) for stack in network.stacks)
    )


def _has_its_tables(stack: Stack, tensors: Tensors) -> bool:
    positions = stack.positions
    rows, width = tensors.shapes[positions.table]
    if tensors.shapes[stack.embedding][1] != stack.dim or positions.table in tensors.matrices:
        return False
    if isinstance(positions, RelativePositions):
        return (rows, width) == (stack.heads, 2 * positions.max_distance + 1)
    return width == stack.dim and {positions.first, positions.padding or 0} <= set(range(rows))


def _is_consistent(network: Network, tensors: Tensors) -> bool:
    encoder, decoder = network.stacks
    return (
        can_search_compiled(network)
        and network.head.inputs == decoder.dim
        and network.head.outputs <= tensors.shapes[decoder.embedding][0]
        and all(layer.cross_attention is None for layer in encoder.layers)
        and all(layer.cross_attention is not None for layer in decoder.layers)
        and all(0 < stack.heads <= _MOST_HEADS for stack in network.stacks)
        and all(stack.attention_width % stack.heads == 0 for stack in network.stacks)
        and all(_is_like_the_first(each, s) for s in network.stacks for each in s.layers)
        and (encoder.layers[0].feed_forward.gated is None)
        == (decoder.layers[0].feed_forward.gated is None)
    )


def _is_like_the_first(layer: Layer, stack: Stack) -> bool:
    """Return whether a layer has the sizes for which the search makes its buffers."""
    width = stack.attention_width
    feed_forward = layer.feed_forward
    products = len(stack.layers[0].feed_forward.inputs)
    # For each block: the outputs of its inputs, those of its memory, and its output's inputs.
    wanted = [(3 * width, 0, width), (products * stack.ffn, 0, stack.ffn)]
    if layer.cross_attention:
        wanted.insert(1, (width, 2 * width, width))
    for block, sizes in zip(layer.blocks, wanted, strict=True):
        own = sum(each.outputs for each in block.inputs)
        remembered = sum(each.outputs for each in block.memory)
        widths = {each.inputs for each in (*block.inputs, *block.memory)} | {block.output.outputs}
        if (own, remembered, block.output.inputs) != sizes or widths != {stack.dim}:
            return False
    return feed_forward.input.outputs == stack.ffn and len(feed_forward.inputs) == products
