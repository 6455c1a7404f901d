"""What one rank holds for the whole of a training run: weights, gradients and optimizer state."""

from dataclasses import dataclass

from scrimp.memory._sizes import MIB
from scrimp.plan._footprint import Footprint


@dataclass(frozen=True)
class State:
    ranks: int = 1
    touched_rows: tuple[int, ...] = ()  # for each sharded table, the most in one update

    def parts(self, model: Footprint, *, is_host: bool) -> dict[str, int]:
        tables, row = len(self.touched_rows), 4 * model.dim
        height = -(-model.vocab_size // self.ranks)  # of a rank's section
        dense = 4 * model.parameters - tables * model.vocab_size * row
        rows = sum((row + 8) * min(height, touched) + 8 * height for touched in self.touched_rows)
        parts = {
            "weights": model.weight_bytes() - tables * (model.vocab_size - height) * row,
            "gradients": dense + rows,
            "optimizer": 2 * (-(-dense // self.ranks) + tables * height * row),
        }
        # gloo's buffers for a reduction, and the rows of one round on their way.
        exchange = (3 if self.ranks > 1 else 0) + ((6 if is_host else 96) if tables else 0)
        return parts | ({"exchange": exchange * MIB} if exchange else {})
