"""What one rank holds for the whole of a training run: weights, gradients and optimizer state."""

import math
from dataclasses import dataclass

from scrimp.memory._profiles import DeviceProfile
from scrimp.memory._sizes import MIB
from scrimp.optim._kinds import Kind, shard_sizes, state_bytes
from scrimp.planner._footprint import Footprint

_FP32 = 4  # bytes
_ROW_ID = 8  # bytes
_MOMENTS = 2  # of Adam, for each weight
# The temporaries of a step. AdamW's is fused, and 8-bit AdamW decodes a window of each moment.
_STEP_BYTES = {"adamw": 0, "adamw8bit": 4 * MIB, "adafactor": 2 * MIB}
_ADAFACTOR_COPIES = 3  # it works on copies of its state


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
        offloadable, _ = self._dense_state_bytes(self.ranks)
        return offloadable

    def saved_bytes(self, model: Footprint) -> int:
        """Return the bytes of the optimizer state and EMA in a checkpoint."""
        dense = sum(self._dense_state_bytes(1))
        return dense + self._embedding_state_bytes(model, model.vocab_size)

    def parts(self, model: Footprint, profile: DeviceProfile, *, offloaded: bool) -> dict[str, int]:
        """Return one rank's bytes of weights, gradients, optimizer state and exchange buffers."""
        own_rows = -(-model.vocab_size // self.ranks)
        on_other_ranks = self._embedding_bytes(model, model.vocab_size - own_rows)
        dense_state = self._held_dense_state_bytes(profile, offloaded=offloaded)
        parts = {
            "weights": model.weight_bytes() - on_other_ranks,
            "gradients": self._gradient_bytes(model, own_rows),
            "optimizer": dense_state + self._embedding_state_bytes(model, own_rows),
        }
        exchange = 0
        if self.ranks > 1:
            exchange += profile.reduction_bytes
        if self.touched_rows:
            exchange += profile.exchange_bytes
        if exchange:
            parts["exchange"] = exchange
        return parts

    def _gradient_bytes(self, model: Footprint, own_rows: int) -> int:
        nbytes = _FP32 * model.parameters - self._embedding_bytes(model, model.vocab_size)
        for touched in self.touched_rows:
            # `RowSums` has the values and the id of each row in use, and an index of all the rows.
            nbytes += min(own_rows, touched) * (_FP32 * model.dim + _ROW_ID)
            nbytes += own_rows * _ROW_ID
        return nbytes

    def _held_dense_state_bytes(self, profile: DeviceProfile, *, offloaded: bool) -> int:
        offloadable, resident = self._dense_state_bytes(self.ranks)
        step_bytes = _STEP_BYTES[self.optimizer]
        if self.optimizer == "adafactor":
            step_bytes = max(step_bytes, _ADAFACTOR_COPIES * resident)
        if offloaded:
            buffers = _MOMENTS * profile.window_buffers * _FP32 * profile.window_elements
            offloadable = min(offloadable, buffers)
        return resident + step_bytes + offloadable

    def _dense_state_bytes(self, ranks: int) -> tuple[int, int]:
        """Return one rank's bytes of optimizer state and EMA as (offloadable, not offloadable)."""
        offloadable, resident = state_bytes(self.optimizer, self.dense_shapes, ranks)
        if self.has_ema:
            elements = sum(map(math.prod, self.dense_shapes))
            offloadable += _FP32 * shard_sizes(elements, ranks)[0]
        return offloadable, resident

    def _embedding_state_bytes(self, model: Footprint, rows: int) -> int:
        """Sharded embeddings have Adam's moments whatever the optimizer, and may have an EMA."""
        copies = _MOMENTS + 1 if self.has_ema else _MOMENTS
        return copies * self._embedding_bytes(model, rows)

    def _embedding_bytes(self, model: Footprint, rows: int) -> int:
        """Return the bytes of so many rows of every sharded embedding."""
        return len(self.touched_rows) * rows * _FP32 * model.dim
