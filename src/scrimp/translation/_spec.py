"""What the shapes of all architectures have in common."""

from abc import ABC, abstractmethod
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Spec(ABC):
    vocab_size: int
    dim: int
    encoder_layers: int
    decoder_layers: int
    tie_source: bool  # the encoder reads the decoder's input table
    tie_output: bool  # the output projection is the decoder's input table

    @property
    @abstractmethod
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Every weight by the name that it is saved under, the output table first."""

    @property
    def narrowed(self) -> list[str]:
        """The weights that products read in bf16, if that is the precision."""
        return [self.output_table]

    @property
    def source_table(self) -> str:
        return self.target_table if self.tie_source else "tables.source"

    @property
    def target_table(self) -> str:
        return "tables.target"

    @property
    def output_table(self) -> str:
        return self.target_table if self.tie_output else "tables.output"

    def table_shapes(self) -> dict[str, tuple[int, ...]]:
        tables = self.output_table, self.target_table, self.source_table
        return dict.fromkeys(tables, (self.vocab_size, self.dim))
