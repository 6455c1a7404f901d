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
        tag = {LANGUAGE_TAG: (self.dim,)} if len(self.targets) > 1 else {}
        return {**dict.fromkeys(embeddings, (self.vocab_size, self.dim)), **tag, **self.layer_roles}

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
        return self._stored(role, *(self.direction or (self.sources[0], self.targets[0])))

    def stored_as(self, role: str) -> list[str]:
        """Return the stored names of the weights that have `role` in any direction."""
        if self._stored(role, self.sources[0], self.targets[0]) == role:
            return [role]
        # A name depends on the source or on the target language, never on both.
        directions = [(self.sources[0], target) for target in self.targets]
        directions += [(source, self.targets[0]) for source in self.sources]
        return list(dict.fromkeys(self._stored(role, *each) for each in directions))

    def _stored(self, role: str, source: str, target: str) -> str:
        if role == "tables.source":
            if self.tie_source and (self.share_inputs or source in self.targets):
                return self._stored("tables.target", source, source)
            side, shared = "encoder", self.share_inputs
        elif role == "tables.output" and not self.tie_output:
            side, shared = "decoder", self.share_outputs
        elif role in ("tables.output", "tables.target"):
            role, side, shared = "tables.target", "decoder", self.share_inputs
        elif role == LANGUAGE_TAG:
            side, shared = "decoder", False
        else:
            side, layer = self.layer_of(role)
            shared = layer >= self.own_encoder_layers
            if side == "decoder":
                shared = layer < self.decoder_layers - self.own_decoder_layers
        language = source if side == "encoder" else target
        languages = self.sources if side == "encoder" else self.targets
        return role if shared or len(languages) == 1 else f"{role}@{language}"
