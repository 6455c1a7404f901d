"""What one rank holds for the whole of a training run: weights, gradients and optimizer state."""

import math
from dataclasses import dataclass

from scrimp.memory._sizes import MIB
from scrimp.optim._kinds import Kind, shard_sizes, state_bytes
from scrimp.planner._footprint import Footprint

_WINDOWS = 2 * MIB  # one of each moment, while they are streamed
_TRANSIENT = {"adamw": 0, "adamw8bit": 4 * MIB, "adafactor": 2 * MIB}


@dataclass(frozen=True)
class State:
    dense_shapes: tuple[tuple[int, ...], ...]  # of the weights that are not sharded tables
    optimizer: Kind = "adamw"
    ranks: int = 1
    touched_rows: tuple[int, ...] = ()  # for each sharded table, the most in one update
    has_ema: bool = False

    @property
    def offloadable_bytes(self) -> int:
        return self._bytes(self.ranks)[0]

    @property
    def saved_bytes(self) -> int:
        """Of the dense weights' optimizer state in a checkpoint."""
        return sum(self._bytes(1))

    def parts(self, model: Footprint, *, is_host: bool, offloaded: bool) -> dict[str, int]:
        embeddings, row = len(self.touched_rows), 4 * model.dim
        height = -(-model.vocab_size // self.ranks)  # of a rank's section
        dense = 4 * model.parameters - embeddings * model.vocab_size * row
        rows = sum((row + 8) * min(height, touched) + 8 * height for touched in self.touched_rows)
        offloadable, held = self._bytes(self.ranks)
        held += _TRANSIENT[self.optimizer] + (
            min(offloadable, _WINDOWS) if offloaded else offloadable
        )
        parts = {
            "weights": model.weight_bytes() - embeddings * (model.vocab_size - height) * row,
            "gradients": dense + rows,
            "optimizer": held + (2 + self.has_ema) * embeddings * height * row,
        }
        # gloo's buffers for a reduction, and the rows of one round on their way.
        exchange = (3 if self.ranks > 1 else 0) + ((6 if is_host else 96) if embeddings else 0)
        return parts | ({"exchange": exchange * MIB} if exchange else {})

    def _bytes(self, ranks: int) -> tuple[int, int]:
        offloadable, held = state_bytes(self.optimizer, self.dense_shapes, ranks)
        own = shard_sizes(sum(map(math.prod, self.dense_shapes)), ranks)[0]
        return offloadable + 4 * own * self.has_ema, held
