"""What the planner needs to know about a model, whatever its architecture."""

from typing import NamedTuple, Protocol

from scrimp.ops._geometry import Tiling


class Shape(NamedTuple):
    """The size of a group of sentence pairs, end tokens included."""

    sentences: int
    source_tokens: int
    target_tokens: int
    longest_source: int
    longest_target: int

    @staticmethod
    def single(source_tokens: int, target_tokens: int) -> "Shape":
        return Shape(1, source_tokens, target_tokens, source_tokens, target_tokens)

    @staticmethod
    def uniform(sentences: int, length: int) -> "Shape":
        return Shape(sentences, sentences * length, sentences * length, length, length)


class Footprint(Protocol):
    """A model's memory in bytes. Every result is an upper bound that grows with the arguments."""

    @property
    def parameters(self) -> int: ...

    @property
    def vocab_size(self) -> int: ...

    @property
    def dim(self) -> int:
        """The embedding dimension."""

    @property
    def largest_block(self) -> int:
        """The number of elements in the largest part of a weight that one matmul reads."""

    @property
    def blocks(self) -> int:
        """The number of blocks to which activation checkpointing can apply."""

    def weight_bytes(self) -> int:
        """Return the bytes of the parameters, any bf16 copy of them, and constant tensors."""

    def kernels(self, tiling: Tiling) -> int:
        """Return the number of distinct matmul shapes in a forward pass."""

    def training_bytes(self, shape: Shape, tiling: Tiling, recomputed: int, loss_rows: int) -> int:
        """Return the workspace needed for a forward and a backward pass."""

    def scoring_bytes(self, shape: Shape, tiling: Tiling, loss_rows: int) -> int:
        """Return the workspace needed to compute the loss without gradients."""

    def search_bytes(self, shape: Shape, tiling: Tiling, beam: int) -> int:
        """Return the workspace needed for a search that runs all `shape.longest_target` steps."""
