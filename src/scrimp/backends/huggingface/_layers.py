"""One description of the layers of all the families, made of the model's own modules."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from scrimp.backends.huggingface._modules import network_of
from scrimp.ops._matrix import Matrix

Module = Any


class Attention(NamedTuple):
    norm: Module
    query: Module
    key: Module
    value: Module
    output: Module


class FeedForward(NamedTuple):
    norm: Module
    input: Module
    activation: Callable[[Tensor], Tensor]
    gated: Module | None  # whose result the activations multiply
    output: Module


class Layer(NamedTuple):
    self_attention: Attention
    cross_attention: Attention | None
    feed_forward: FeedForward


class Stack(NamedTuple):
    """An encoder or a decoder."""

    module: Module
    layers: list[Layer]
    heads: int
    query_scale: float
    embedding_scale: float = 1.0
    positions: Module | None = None  # the module that has the table of absolute positions
    relative: Module | None = None  # T5's attention that has the table of relative positions
    embedding_norm: Module | None = None
    final_norm: Module | None = None  # a stack that has one is pre-norm

    @property
    def embedding(self) -> Tensor:
        return self.module.embed_tokens.weight  # type: ignore[no-any-return]

    @property
    def position_table(self) -> tuple[Tensor, int]:
        """The table, and the row of the first position."""
        owner: Any = self.positions
        return owner.weight if hasattr(owner, "weight") else owner.weights, getattr(
            owner, "offset", 0
        )

    @property
    def attention_width(self) -> int:
        return int(self.layers[0].self_attention.key.out_features)

    def token_floats(self, keys: int) -> int:
        """Return the most values that a layer holds for one token that attends to `keys` keys."""
        first = self.layers[0].feed_forward.input
        # T5's GELU is written in several steps, and each has a result.
        return int(
            5 * first.out_features
            + 8 * max(first.in_features, self.attention_width)
            + 4 * self.heads * keys
        )


class Network(NamedTuple):
    encoder: Stack
    decoder: Stack
    head: Tensor | Matrix
    head_bias: Tensor | None
    output_scale: float
    pad: int
    description: Any

    @property
    def head_weight(self) -> Tensor:
        """The head of a model that has not been converted."""
        assert isinstance(self.head, Tensor)
        return self.head

    @staticmethod
    def of(model: Any) -> "Network":
        config, bias = model.config, getattr(model, "final_logits_bias", None)
        describe = _t5_stack if config.model_type in ("t5", "mt5") else _bart_stack
        # Older versions of transformers scale whenever the head is tied.
        is_scaled = getattr(config, "scale_decoder_outputs", config.tie_word_embeddings)
        return Network(
            describe(model.get_encoder()),
            describe(model.get_decoder()),
            model.get_output_embeddings().weight,
            None if bias is None else bias.view(-1),
            config.d_model**-0.5 if config.model_type == "t5" and is_scaled else 1.0,
            config.pad_token_id,
            network_of(model),
        )


def _bart_stack(stack: Module) -> Stack:
    """Describe BART's layers, which Marian, M2M100 and mBART share."""

    def attention(layer: Module, name: str) -> Attention:
        norm, own = getattr(layer, f"{name}_layer_norm"), getattr(layer, name)
        return Attention(norm, own.q_proj, own.k_proj, own.v_proj, own.out_proj)

    layers = [
        Layer(
            attention(layer, "self_attn"),
            attention(layer, "encoder_attn") if hasattr(layer, "encoder_attn") else None,
            FeedForward(layer.final_layer_norm, layer.fc1, layer.activation_fn, None, layer.fc2),
        )
        for layer in stack.layers
    ]
    first = stack.layers[0].self_attn
    return Stack(
        stack,
        layers,
        first.num_heads,
        first.scaling,
        stack.config.d_model**0.5 if stack.config.scale_embedding else 1.0,
        positions=stack.embed_positions,
        embedding_norm=getattr(stack, "layernorm_embedding", None),
        final_norm=getattr(stack, "layer_norm", None),
    )


def _t5_stack(stack: Module) -> Stack:
    def attention(block: Module, own: Module) -> Attention:
        return Attention(block.layer_norm, own.q, own.k, own.v, own.o)

    def described(own: Module, *rest: Module) -> Layer:
        dense, gated = rest[-1].DenseReluDense, getattr(rest[-1].DenseReluDense, "wi_1", None)
        return Layer(
            attention(own, own.SelfAttention),
            attention(rest[0], rest[0].EncDecAttention) if len(rest) > 1 else None,
            FeedForward(
                rest[-1].layer_norm, dense.wi_0 if gated else dense.wi, dense.act, gated, dense.wo
            ),
        )

    first = stack.block[0].layer[0].SelfAttention
    layers = [described(*block.layer) for block in stack.block]
    return Stack(
        stack, layers, first.n_heads, 1.0, relative=first, final_norm=stack.final_layer_norm
    )
