"""The shape of a Transformer and the names of its weights, which saved runs depend on."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from scrimp.models._spec import Half, Shapes, Spec

BlockKind = Literal["self_attention", "cross_attention", "feed_forward"]


@dataclass(frozen=True, kw_only=True)
class TransformerSpec(Spec):
    ffn: int
    heads: int
    positions: int

    def blocks(self, side: Half) -> list[tuple[str, BlockKind]]:
        """Return the name and kind of each residual block, in order."""
        kinds: tuple[BlockKind, ...] = ("self_attention", "feed_forward")
        layers = self.encoder_layers
        if side == "decoder":
            kinds = ("self_attention", "cross_attention", "feed_forward")
            layers = self.decoder_layers
        return [(f"{side}.{layer}.{kind}", kind) for layer in range(layers) for kind in kinds]

    @property
    def mixed_precision(self) -> list[str]:
        matrices = (name for name, shape in self.shapes.items() if len(shape) == 2)
        in_layers = [name for name in matrices if not name.startswith("tables")]
        return super().mixed_precision + in_layers

    def layer_of(self, role: str) -> tuple[Half, int]:
        """Return a weight's side and layer. A side's final norm belongs to its last layer."""
        side, layer, _ = role.split(".", 2)
        if side == "encoder":
            return "encoder", self.encoder_layers - 1 if layer == "norm" else int(layer)
        return "decoder", self.decoder_layers - 1 if layer == "norm" else int(layer)

    @cached_property
    def layer_roles(self) -> Shapes:
        """The shapes by role. Matrices are (outputs, inputs), and the norms supply their bias."""
        dim, ffn, shapes = self.dim, self.ffn, Shapes()
        norm = {"norm.scale": (dim,), "norm.shift": (dim,)}
        square = dim, dim
        matrices = {
            "self_attention": {"input": (3 * dim, dim), "output": square},
            "cross_attention": {"input": square, "memory": (2 * dim, dim), "output": square},
            "feed_forward": {"input": (ffn, dim), "output": (dim, ffn)},
        }
        for side in ("encoder", "decoder"):
            for block, kind in self.blocks(side):
                shapes |= {f"{block}.{name}": s for name, s in (norm | matrices[kind]).items()}
            shapes |= {f"{side}.{name}": shape for name, shape in norm.items()}
        return shapes
