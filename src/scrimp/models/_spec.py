"""The hyperparameters that all architectures have, and which weights the languages share.

A model reads its weights by role, such as `encoder.0.feed_forward.input`. A role that is not shared
has one weight for each language, stored with a suffix such as `@en`.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, Self

from scrimp.text._sources import UNNAMED, Direction

Shapes = dict[str, tuple[int, ...]]
Half = Literal["encoder", "decoder"]

LANGUAGE_TAG = "tables.language"  # added to each input of a decoder that writes several languages


@dataclass(frozen=True, kw_only=True)
class Spec(ABC):
    """The sizes of a model, and the mapping from the roles of its weights to their stored names.

    With `tie_source`, the encoder uses the decoder's input embedding if there is one for the source
    language.
    """

    vocab_size: int
    dim: int
    encoder_layers: int
    decoder_layers: int
    tie_source: bool
    tie_output: bool  # the output projection is the decoder's input embedding
    sources: tuple[str, ...] = UNNAMED[:1]
    targets: tuple[str, ...] = UNNAMED[1:]
    share_inputs: bool = True  # one input embedding for all languages
    share_outputs: bool = True
    own_encoder_layers: int = 0  # how many of the first layers are separate for each language
    own_decoder_layers: int = 0  # how many of the last layers are separate for each language
    direction: Direction | None = None  # the direction that roles refer to; by default the first

    @property
    @abstractmethod
    def layer_roles(self) -> Shapes:
        """The shapes of one direction's weights by role, apart from the embeddings."""

    @abstractmethod
    def layer_of(self, role: str) -> tuple[Half, int]:
        """Return the side and the layer whose sharing between languages a weight follows."""

    @cached_property
    def roles(self) -> Shapes:
        """The shapes of all of one direction's weights by role."""
        embeddings = "tables.output", "tables.target", "tables.source"
        shapes: Shapes = dict.fromkeys(embeddings, (self.vocab_size, self.dim))
        if len(self.targets) > 1:
            shapes[LANGUAGE_TAG] = (self.dim,)
        return shapes | self.layer_roles

    @cached_property
    def shapes(self) -> Shapes:
        """The shape of every weight, by the name that it is stored under."""
        return {name: shape for role, shape in self.roles.items() for name in self.stored_as(role)}

    @property
    def mixed_precision(self) -> list[str]:
        """The names of the weights that get a bf16 copy under mixed precision."""
        return self.stored_as("tables.output")

    @property
    def source_embedding(self) -> str:
        return self.stored("tables.source")

    @property
    def target_embedding(self) -> str:
        return self.stored("tables.target")

    def toward(self, direction: Direction) -> Self:
        """Return a copy whose roles refer to the weights of `direction`."""
        return replace(self, direction=direction)

    def stored(self, role: str) -> str:
        """Return the stored name of the weight that has `role` in the current direction."""
        source, target = self.direction or (self.sources[0], self.targets[0])
        return self._stored(role, source, target)

    def stored_as(self, role: str) -> list[str]:
        """Return the stored names of the weights that have `role` in any direction."""
        if self._stored(role, self.sources[0], self.targets[0]) == role:
            return [role]
        # A name depends on the source or on the target language, never on both.
        directions = [(self.sources[0], target) for target in self.targets]
        directions += [(source, self.targets[0]) for source in self.sources]
        return list(dict.fromkeys(self._stored(role, *each) for each in directions))

    def _stored(self, role: str, source: str, target: str) -> str:
        has_decoder_embedding = self.share_inputs or source in self.targets
        if role == "tables.source" and self.tie_source and has_decoder_embedding:
            return self._stored("tables.target", source, source)
        if role == "tables.output" and self.tie_output:
            return self._stored("tables.target", source, target)
        side, is_shared = self._sharing(role)
        if is_shared:
            return role
        if side == "encoder":
            return _of_language(role, source, self.sources)
        return _of_language(role, target, self.targets)

    def _sharing(self, role: str) -> tuple[Half, bool]:
        """Return the side of a weight that is not tied, and whether its languages share it."""
        if role == "tables.source":
            return "encoder", self.share_inputs
        if role == "tables.target":
            return "decoder", self.share_inputs
        if role == "tables.output":
            return "decoder", self.share_outputs
        if role == LANGUAGE_TAG:
            return "decoder", False
        side, layer = self.layer_of(role)
        if side == "encoder":
            return side, layer >= self.own_encoder_layers
        return side, layer < self.decoder_layers - self.own_decoder_layers


def _of_language(role: str, language: str, languages: tuple[str, ...]) -> str:
    return role if len(languages) == 1 else f"{role}@{language}"
