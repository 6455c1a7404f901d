"""How the layers cut up their work. Plain arithmetic, shared with the planner."""

from collections.abc import Iterator
from dataclasses import dataclass

from scrimp.memory._sizes import round_up

QUERY_CHUNK = 128  # queries scored at once, which keeps attention's memory linear in length
_SHORT = 64  # up to this width, attention's probabilities are cheaper to keep than to compute again
UPCAST_ELEMENTS = 2**18  # of a bf16 weight gradient, converted to fp32 at once
DROPOUT_POOL = 2**16  # windows that a dropout mask is chosen from
_NARROWEST_PADDING = 16  # torch's CPU softmax is five times slower on rows below one vector
_WEIGHT_BLOCK = 4096  # MKL's buffers, and bf16 weight gradients, grow with a matrix's height


def spans(total: int, step: int) -> Iterator[slice]:
    return (slice(start, min(start + step, total)) for start in range(0, total, step))


def padded_width(longest: int) -> int:
    """Slots for each sentence when attention lays them side by side."""
    return max(longest, _NARROWEST_PADDING)


def keeps_probabilities(queries: int, keys: int) -> bool:
    return queries <= _SHORT and keys <= _SHORT


def saved_per_row(kind: str, hidden: int, projected: int) -> int:
    """Values that a recurrent cell keeps for each row."""
    if kind == "lstm":
        return 7 * hidden + 2 * projected
    return (7 if kind == "gru" else 2) * hidden


def weight_block(height: int) -> int:
    """Rows of a weight matrix that one product covers: even blocks of bounded height."""
    blocks = -(-height // _WEIGHT_BLOCK)
    return -(-height // blocks)


@dataclass(frozen=True)
class Tiling:
    """The only row counts that matrix products may have, largest first; empty allows any.

    oneDNN compiles a kernel for every shape that it sees and keeps over half a MiB for each.
    Cutting the rows into a few fixed sizes bounds that cache by construction.
    """

    tiles: tuple[int, ...] = ()

    def pad(self, rows: int) -> int:
        """The fewest rows from `rows` up that the tiles cover exactly."""
        return round_up(rows, self.tiles[-1]) if self.tiles else rows

    def split(self, rows: int) -> Iterator[slice]:
        """Whole tiles, largest first, then whatever is left."""
        start = 0
        for tile in self.tiles:
            while rows - start >= tile:
                yield slice(start, start + tile)
                start += tile
        if start < rows:
            yield slice(start, rows)

    def kernels(self, height: int) -> int:
        """Kernels compiled for one kind of product with a weight of this height."""
        return len(self.tiles) * (2 if height % weight_block(height) else 1)
