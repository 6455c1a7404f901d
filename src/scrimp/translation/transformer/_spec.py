"""The shape of a Transformer and the names of its weights, which saved runs depend on."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

BlockKind = Literal["self_attention", "cross_attention", "feed_forward"]


@dataclass(frozen=True, kw_only=True)
class TransformerSpec:
    vocab_size: int
    dim: int
    ffn: int
    heads: int
    encoder_layers: int
    decoder_layers: int
    tie_source: bool  # the encoder reads the decoder's input table
    tie_output: bool  # the output projection is the decoder's input table
    positions: int

    @property
    def source_table(self) -> str:
        return self.target_table if self.tie_source else "tables.source"

    @property
    def target_table(self) -> str:
        return "tables.target"

    @property
    def output_table(self) -> str:
        return self.target_table if self.tie_output else "tables.output"

    def blocks(self, side: Literal["encoder", "decoder"]) -> list[tuple[str, BlockKind]]:
        """The name and kind of each residual block, in order."""
        kinds: tuple[BlockKind, ...] = ("self_attention", "feed_forward")
        layers = self.encoder_layers
        if side == "decoder":
            kinds = ("self_attention", "cross_attention", "feed_forward")
            layers = self.decoder_layers
        return [(f"{side}.{layer}.{kind}", kind) for layer in range(layers) for kind in kinds]

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Every weight. Matrices are (outputs, inputs) and have no bias: the norms supply one."""
        dim, ffn = self.dim, self.ffn
        tables = self.target_table, self.source_table, self.output_table
        shapes: dict[str, tuple[int, ...]] = dict.fromkeys(tables, (self.vocab_size, dim))
        norm = {"norm.scale": (dim,), "norm.shift": (dim,)}
        matrices = {
            "self_attention": {"input": (3 * dim, dim), "output": (dim, dim)},
            "cross_attention": {
                "input": (dim, dim),
                "memory": (2 * dim, dim),
                "output": (dim, dim),
            },
            "feed_forward": {"input": (ffn, dim), "output": (dim, ffn)},
        }
        for side in ("encoder", "decoder"):
            for block, kind in self.blocks(side):
                shapes |= {f"{block}.{name}": s for name, s in (norm | matrices[kind]).items()}
            shapes |= {f"{side}.{name}": shape for name, shape in norm.items()}
        return shapes
