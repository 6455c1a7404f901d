"""The shape of a recurrent model and the names of its weights, which saved runs depend on."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from scrimp.models._spec import Half, Shapes, Spec

DIRECTIONS = ("forward", "backward")
_GATES = {"lstm": 4, "gru": 3}


@dataclass(frozen=True, kw_only=True)
class RecurrentSpec(Spec):
    cell: Literal["lstm", "gru"]

    @property
    def gates(self) -> int:
        """The total width of a cell's gates."""
        return self.dim * _GATES[self.cell]

    def layer_of(self, role: str) -> tuple[Half, int]:
        """Return a weight's side and layer.

        The readout belongs to the decoder's last layer, and attention to its first.
        """
        side, part, *_ = role.split(".")
        if side == "encoder":
            return "encoder", int(part)
        if part.isdigit():
            return "decoder", int(part)
        if part == "readout":
            return "decoder", self.decoder_layers - 1
        return "decoder", 0

    @cached_property
    def layer_roles(self) -> Shapes:
        """The shapes by role. Matrices are (outputs, inputs), with the gates in torch's order."""
        dim = self.dim
        shapes = Shapes()

        def add_cell(name: str, inputs: int) -> None:
            shapes[f"{name}.input"] = self.gates, inputs
            shapes[f"{name}.hidden"] = self.gates, dim
            shapes[f"{name}.bias"] = (self.gates,)

        for layer in range(self.encoder_layers):
            for direction in DIRECTIONS:
                add_cell(f"encoder.{layer}.{direction}", 2 * dim if layer else dim)
        for layer in range(self.decoder_layers):
            add_cell(f"decoder.{layer}", dim)
        return shapes | {
            "decoder.start": (dim, dim),
            "decoder.context": (self.gates, 2 * dim),
            "decoder.readout": (dim, 3 * dim),
            "attention.keys": (dim, 2 * dim),
            "attention.query": (dim, dim),
            "attention.score": (1, dim),
        }
