"""What the planner needs to know about a model, whatever its architecture."""

from typing import NamedTuple, Protocol

from scrimp.ops._geometry import Tiling


class Shape(NamedTuple):
    """The size of some sentence pairs, end tokens included."""

    sentences: int
    source_tokens: int
    target_tokens: int
    longest_source: int
    longest_target: int

    @staticmethod
    def uniform(sentences: int, length: int) -> "Shape":
        return Shape(sentences, sentences * length, sentences * length, length, length)


class Footprint(Protocol):
    """A model's memory in bytes. Every figure is an upper bound, and grows with its arguments."""

    @property
    def parameters(self) -> int: ...

    @property
    def vocab_size(self) -> int: ...

    @property
    def dim(self) -> int:
        """The width of the tables."""

    @property
    def largest_block(self) -> int:
        """Elements in the largest part of a weight that one matrix product reads."""

    @property
    def blocks(self) -> int:
        """How many parts of the model can be recomputed instead of kept."""

    def weight_bytes(self) -> int:
        """The parameters, any bf16 copy of them, and constant tables."""

    def kernels(self, tiling: Tiling) -> int:
        """Distinct shapes among the matrix products of a forward pass."""

    def training_bytes(self, shape: Shape, tiling: Tiling, recomputed: int, loss_rows: int) -> int:
        """Workspace for a forward and a backward pass."""

    def scoring_bytes(self, shape: Shape, tiling: Tiling, loss_rows: int) -> int:
        """Workspace for the loss alone."""

    def search_bytes(self, shape: Shape, tiling: Tiling, beam: int) -> int:
        """Workspace for a search that runs for all of `shape.longest_target` steps."""
