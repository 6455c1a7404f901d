"""The shape of a Transformer and the names of its weights, which saved runs depend on."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray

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
from scrimp.models._spec import LANGUAGE_TAG, Half, Shapes, Spec
from scrimp.ops._geometry import NORM_EPSILON

BlockKind = Literal["self_attention", "cross_attention", "feed_forward"]
SINUSOIDS = "sinusoids"  # the description's name for the table of positions, which is not saved
_KINDS: dict[Half, tuple[BlockKind, ...]] = {
    "encoder": ("self_attention", "feed_forward"),
    "decoder": ("self_attention", "cross_attention", "feed_forward"),
}


@dataclass(frozen=True, kw_only=True)
class TransformerSpec(Spec):
    ffn: int
    heads: int
    positions: int

    def blocks(self, side: Half) -> list[tuple[str, BlockKind]]:
        """Return the name and kind of each residual block, in order."""
        layers = range(self._depth(side))
        return [(f"{side}.{layer}.{kind}", kind) for layer in layers for kind in _KINDS[side]]

    @property
    def mixed_precision(self) -> list[str]:
        matrices = (name for name, shape in self.shapes.items() if len(shape) == 2)
        in_layers = [name for name in matrices if not name.startswith("tables")]
        return super().mixed_precision + in_layers

    def layer_of(self, role: str) -> tuple[Half, int]:
        """Return a weight's side and layer. A side's final norm belongs to its last layer."""
        first, layer, _ = role.split(".", 2)
        side: Half = "encoder" if first == "encoder" else "decoder"
        if layer == "norm":
            return side, self._depth(side) - 1
        return side, int(layer)

    @cached_property
    def layer_roles(self) -> Shapes:
        """The shapes by role. Matrices are (outputs, inputs), and the norms supply their bias."""
        dim = self.dim
        square = dim, dim
        norm = {"norm.scale": (dim,), "norm.shift": (dim,)}
        matrices = {
            "self_attention": {"input": (3 * dim, dim), "output": square},
            "cross_attention": {"input": square, "memory": (2 * dim, dim), "output": square},
            "feed_forward": {"input": (self.ffn, dim), "output": (dim, self.ffn)},
        }
        shapes = Shapes()
        for side in _KINDS:
            for block, kind in self.blocks(side):
                shapes |= {f"{block}.{name}": s for name, s in (norm | matrices[kind]).items()}
            shapes |= {f"{side}.{name}": shape for name, shape in norm.items()}
        return shapes

    @cached_property
    def network(self) -> Network:
        """The description of the current direction. It names each tensor as that is stored."""
        tag = self.stored(LANGUAGE_TAG) if LANGUAGE_TAG in self.roles else None
        return Network(
            encoder=self._stack("encoder", self.source_embedding, None),
            decoder=self._stack("decoder", self.target_embedding, tag),
            head=self._linear("tables.output"),
            activation="relu",
            norm_kind="layer",
            norm_epsilon=NORM_EPSILON,
            is_pre_norm=True,
        )

    def _depth(self, side: Half) -> int:
        return self.encoder_layers if side == "encoder" else self.decoder_layers

    def _stack(self, side: Half, embedding: str, tag: str | None) -> Stack:
        return Stack(
            name=side,
            embedding=embedding,
            tag=tag,
            embedding_scale=self.dim**0.5,
            positions=AbsolutePositions(table=SINUSOIDS),
            layers=tuple(self._layer(side, index) for index in range(self._depth(side))),
            heads=self.heads,
            query_scale=(self.dim // self.heads) ** -0.5,
            final_norm=self._norm(side),
        )

    def _layer(self, side: Half, index: int) -> Layer:
        layer = f"{side}.{index}"
        cross_attention = None
        if side == "decoder":
            memory = self._linear(f"{layer}.cross_attention.memory")
            cross_attention = self._attention(f"{layer}.cross_attention", memory)
        return Layer(
            self._attention(f"{layer}.self_attention"),
            cross_attention,
            self._feed_forward(f"{layer}.feed_forward"),
        )

    def _attention(self, block: str, *memory: Linear) -> Attention:
        return Attention(
            name=block,
            norm=self._norm(block),
            inputs=(self._linear(f"{block}.input"),),
            memory=memory,
            output=self._linear(f"{block}.output"),
        )

    def _feed_forward(self, block: str) -> FeedForward:
        return FeedForward(
            name=block,
            norm=self._norm(block),
            input=self._linear(f"{block}.input"),
            output=self._linear(f"{block}.output"),
        )

    def _linear(self, role: str) -> Linear:
        outputs, inputs = self.roles[role]
        return Linear(name=role, inputs=inputs, outputs=outputs, weight=self.stored(role))

    def _norm(self, owner: str) -> Norm:
        name = f"{owner}.norm"
        return Norm(
            name=name, scale=self.stored(f"{name}.scale"), shift=self.stored(f"{name}.shift")
        )


def sinusoids(positions: int, dim: int) -> NDArray[np.float32]:
    """Return position encodings: sines in the first half of a row, cosines in the second."""
    half = dim // 2
    rates = 10000.0 ** (-np.arange(half) / max(half, 1))
    embedding = np.zeros((positions, dim), np.float32)
    for position, row in enumerate(embedding):
        row[:half] = np.sin(position * rates)
        row[half : 2 * half] = np.cos(position * rates)
    return embedding
