"""The layers that BART, mBART, Marian and M2M100 have in common."""

from abc import abstractmethod
from typing import Any

from scrimp.backends.huggingface.families._family import Family, Settings, SizeKeys
from scrimp.models._network import (
    AbsolutePositions,
    Attention,
    FeedForward,
    Layer,
    Linear,
    Network,
    Norm,
    Stack,
)

_USUAL_POSITIONS = 1024  # transformers' default for each of these families
_EPSILON = 1e-5  # torch's default, as their configs have no setting for it


class BartLike(Family):
    size_keys = SizeKeys(
        encoder_layers="encoder_layers",
        decoder_layers="decoder_layers",
        ffn="encoder_ffn_dim",
        heads="encoder_attention_heads",
    )
    dropout_key = "dropout"
    learning_rate = 7e-5
    lora_learning_rate = 7e-4
    is_pre_norm: bool  # each stack then ends with a norm too
    has_embedding_norm: bool
    head_bias: str | None = "final_logits_bias"

    @abstractmethod
    def position_table(self, module: str, config: Any) -> AbsolutePositions:
        """Describe the positions that `module` holds."""

    def positions(self, settings: Settings) -> int:
        return int(settings.get("max_position_embeddings", _USUAL_POSITIONS))

    def network(self, config: Any) -> Network:
        head = Linear(
            name="lm_head",
            inputs=config.d_model,
            outputs=self.target_rows(config),
            weight="lm_head.weight",
            bias=self.head_bias,
        )
        return Network(
            encoder=self._stack(config, "encoder"),
            decoder=self._stack(config, "decoder"),
            head=head,
            activation=config.activation_function,
            norm_kind="layer",
            norm_epsilon=_EPSILON,
            is_pre_norm=self.is_pre_norm,
        )

    def _stack(self, config: Any, side: str) -> Stack:
        name = f"model.{side}"
        dim = config.d_model
        ffn = getattr(config, f"{side}_ffn_dim")
        heads = getattr(config, f"{side}_attention_heads")
        layers = tuple(
            _layer(f"{name}.layers.{index}", dim, ffn, is_decoder=side == "decoder")
            for index in range(getattr(config, f"{side}_layers"))
        )
        embedding_norm = _norm(f"{name}.layernorm_embedding")
        final_norm = _norm(f"{name}.layer_norm")
        return Stack(
            name=name,
            embedding=f"{name}.embed_tokens.weight",
            embedding_scale=dim**0.5 if config.scale_embedding else 1.0,
            positions=self.position_table(f"{name}.embed_positions", config),
            embedding_norm=embedding_norm if self.has_embedding_norm else None,
            layers=layers,
            heads=heads,
            query_scale=(dim // heads) ** -0.5,
            final_norm=final_norm if self.is_pre_norm else None,
        )


def _layer(name: str, dim: int, ffn: int, *, is_decoder: bool) -> Layer:
    cross_attention = None
    if is_decoder:
        cross_attention = _attention(f"{name}.encoder_attn", dim, is_cross=True)
    feed_forward = FeedForward(
        name=name,
        norm=_norm(f"{name}.final_layer_norm"),
        input=_linear(f"{name}.fc1", dim, ffn),
        activation=f"{name}.activation_fn",
        output=_linear(f"{name}.fc2", ffn, dim),
    )
    return Layer(
        _attention(f"{name}.self_attn", dim, is_cross=False), cross_attention, feed_forward
    )


def _attention(name: str, dim: int, *, is_cross: bool) -> Attention:
    projections = tuple(_linear(f"{name}.{part}_proj", dim, dim) for part in "qkv")
    own = 1 if is_cross else len(projections)
    return Attention(
        name=name,
        norm=_norm(f"{name}_layer_norm"),
        inputs=projections[:own],
        memory=projections[own:],
        output=_linear(f"{name}.out_proj", dim, dim),
    )


def _linear(name: str, inputs: int, outputs: int) -> Linear:
    return Linear(
        name=name, inputs=inputs, outputs=outputs, weight=f"{name}.weight", bias=f"{name}.bias"
    )


def _norm(name: str) -> Norm:
    return Norm(name=name, scale=f"{name}.weight", shift=f"{name}.bias")
