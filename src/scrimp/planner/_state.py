"""What one rank holds for the whole of a training run: weights, gradients and optimizer state."""

import math
from dataclasses import dataclass

from scrimp.memory._profiles import PROFILES
from scrimp.memory._sizes import MIB
from scrimp.optim._kinds import Kind, shard_sizes, state_bytes
from scrimp.planner._footprint import Footprint

_TRANSIENT = {"adamw": 0, "adamw8bit": 4 * MIB, "adafactor": 2 * MIB}


@dataclass(frozen=True)
class State:
    """The settings that determine the size of a rank's weights, gradients and optimizer state."""

    dense_shapes: tuple[tuple[int, ...], ...]  # all weights except sharded embeddings
    optimizer: Kind = "adamw"
    ranks: int = 1
    touched_rows: tuple[int, ...] = ()  # the most rows in one update, for each sharded embedding
    has_ema: bool = False

    @property
    def offloadable_bytes(self) -> int:
        """The bytes of one rank's optimizer state and EMA that can be offloaded."""
        return self._bytes(self.ranks)[0]

    @property
    def saved_bytes(self) -> int:
        """The bytes of the dense weights' optimizer state and EMA in a checkpoint."""
        return sum(self._bytes(1))

    def parts(self, model: Footprint, *, is_host: bool, offloaded: bool) -> dict[str, int]:
        """Return one rank's bytes of weights, gradients, optimizer state and exchange buffers."""
        embeddings, row = len(self.touched_rows), 4 * model.dim
        height = -(-model.vocab_size // self.ranks)  # the rows in a rank's shard
        dense = 4 * model.parameters - embeddings * model.vocab_size * row
        rows = sum((row + 8) * min(height, touched) + 8 * height for touched in self.touched_rows)
        offloadable, held = self._bytes(self.ranks)
        # Adafactor works on copies of its state.
        held += max(_TRANSIENT[self.optimizer], 3 * held * (self.optimizer == "adafactor"))
        # Each of two offloaded moments needs one buffer, or two on a GPU.
        buffers = 8 * PROFILES["cpu" if is_host else "cuda"].window_elements * (1 if is_host else 2)
        held += min(offloadable, buffers) if offloaded else offloadable
        parts = {
            "weights": model.weight_bytes() - embeddings * (model.vocab_size - height) * row,
            "gradients": dense + rows,
            "optimizer": held + (2 + self.has_ema) * embeddings * height * row,
        }
        # gloo's buffers for a reduction, and the embedding rows in transit during one round.
        exchange = (3 if self.ranks > 1 else 0) + ((6 if is_host else 96) if embeddings else 0)
        return parts | ({"exchange": exchange * MIB} if exchange else {})

    def _bytes(self, ranks: int) -> tuple[int, int]:
        """Return one rank's bytes of optimizer state and EMA as (offloadable, not offloadable)."""
        offloadable, held = state_bytes(self.optimizer, self.dense_shapes, ranks)
        own = shard_sizes(sum(map(math.prod, self.dense_shapes)), ranks)[0]
        return offloadable + 4 * own * self.has_ema, held
