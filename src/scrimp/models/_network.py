"""A plain description of an encoder-decoder Transformer. This does not import torch.

It says what the layers compute, and names each tensor without holding any. The names are those of
the model that it describes: attribute paths for Hugging Face's, and stored names for scrimp's own.
The torch decoder, the compiled search and the CTranslate2 export all read it.
"""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Linear:
    """x @ weight.T + bias, with a weight of (outputs, inputs)."""

    name: str
    inputs: int
    outputs: int
    weight: str
    bias: str | None = None


@dataclass(frozen=True, kw_only=True)
class Norm:
    name: str
    scale: str
    shift: str | None = None


@dataclass(frozen=True, kw_only=True)
class Attention:
    """A residual block of attention.

    The outputs of `inputs` and then of `memory`, side by side, are the queries, the keys and the
    values. So a model may store them as one matrix or as several.
    """

    name: str
    norm: Norm
    inputs: tuple[Linear, ...]  # these read the block's own input
    memory: tuple[Linear, ...] = ()  # these read the encoder's output
    output: Linear


@dataclass(frozen=True, kw_only=True)
class FeedForward:
    """A residual block of output(activation(input(x)) × gated(x))."""

    name: str
    norm: Norm
    input: Linear
    activation: str | None = None  # the name of the module that applies it, if there is one
    gated: Linear | None = None
    output: Linear

    @property
    def inputs(self) -> tuple[Linear, ...]:
        return (self.input,) if self.gated is None else (self.input, self.gated)

    @property
    def memory(self) -> tuple[Linear, ...]:
        return ()


@dataclass(frozen=True)
class Layer:
    self_attention: Attention
    cross_attention: Attention | None
    feed_forward: FeedForward

    @property
    def attentions(self) -> list[Attention]:
        if self.cross_attention is None:
            return [self.self_attention]
        return [self.self_attention, self.cross_attention]

    @property
    def blocks(self) -> list[Attention | FeedForward]:
        return [*self.attentions, self.feed_forward]


@dataclass(frozen=True, kw_only=True)
class AbsolutePositions:
    """A table with a row for each position, which is added to the token's embedding."""

    table: str
    first: int = 0  # the row of the first position
    padding: int | None = None  # a token that takes the row of its own id, wherever it is


@dataclass(frozen=True, kw_only=True)
class RelativePositions:
    """T5's bias on self-attention's scores, by the distance from the query to the key."""

    name: str
    table: str
    max_distance: int


@dataclass(frozen=True, kw_only=True)
class Stack:
    """An encoder or a decoder."""

    name: str
    embedding: str
    tag: str | None = None  # a vector that is added to every row of the embedding
    embedding_scale: float
    positions: AbsolutePositions | RelativePositions
    embedding_norm: Norm | None = None
    layers: tuple[Layer, ...]
    heads: int
    query_scale: float
    final_norm: Norm | None = None

    @property
    def blocks(self) -> list[Attention | FeedForward]:
        return [block for layer in self.layers for block in layer.blocks]

    @property
    def norms(self) -> list[Norm]:
        outer = filter(None, [self.embedding_norm, self.final_norm])
        return [*(block.norm for block in self.blocks), *outer]

    @property
    def dim(self) -> int:
        return self.layers[0].feed_forward.input.inputs

    @property
    def ffn(self) -> int:
        return self.layers[0].feed_forward.input.outputs

    @property
    def attention_width(self) -> int:
        """The width of all the heads together, which need not be `dim`."""
        return self.layers[0].self_attention.output.inputs

    @property
    def head_size(self) -> int:
        return self.attention_width // self.heads


@dataclass(frozen=True, kw_only=True)
class Network:
    encoder: Stack
    decoder: Stack
    head: Linear
    output_scale: float = 1.0  # of the head's input
    activation: str  # as transformers names it, such as relu or gelu_new
    norm_kind: Literal["layer", "rms"]
    norm_epsilon: float
    is_pre_norm: bool  # a block's norm takes its input, and not its sum with the residual

    @property
    def stacks(self) -> tuple[Stack, Stack]:
        return self.encoder, self.decoder

    @property
    def linears(self) -> list[Linear]:
        blocks = *self.encoder.blocks, *self.decoder.blocks
        inner = (each for block in blocks for each in (*block.inputs, *block.memory, block.output))
        return [*inner, self.head]

    @property
    def matrices(self) -> list[str]:
        """The names of the embeddings and of the linear layers' weights, each once."""
        names = [stack.embedding for stack in self.stacks]
        names += [linear.weight for linear in self.linears]
        return list(dict.fromkeys(names))

    @property
    def vectors(self) -> dict[str, int]:
        """The length of each bias, norm and tag, by name."""
        lengths = {linear.bias: linear.outputs for linear in self.linears}
        for stack in self.stacks:
            lengths[stack.tag] = stack.dim
            for norm in stack.norms:
                lengths |= dict.fromkeys([norm.scale, norm.shift], stack.dim)
        return {name: length for name, length in lengths.items() if name}
