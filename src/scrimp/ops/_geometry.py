"""The chunk and tile sizes of the kernels. Plain arithmetic, shared with the planner."""

from collections.abc import Iterator
from dataclasses import dataclass

from scrimp.memory._sizes import round_up

NORM_EPSILON = 1e-5  # torch's default, which csrc/rowwise.h has too
QUERY_CHUNK = 128  # queries scored at once, which keeps attention's memory linear in length
_SHORT = 64  # up to this width, attention's probabilities are cheaper to save than to recompute
UPCAST_ELEMENTS = 2**18  # how much of a bf16 weight gradient is converted to fp32 at once
DROPOUT_POOL = 2**16  # the number of windows that a dropout mask is chosen from
_NARROWEST_PADDING = 16  # torch's CPU softmax is five times slower on rows under a SIMD vector
_VECTOR = 16  # floats in the widest vector of the compiled kernels
_WEIGHT_BLOCK = 4096  # MKL's buffers, and bf16 weight gradients, grow with a matrix's height


def spans(total: int, step: int) -> Iterator[slice]:
    """Yield consecutive slices of at most `step` items that cover `range(total)`."""
    return (slice(start, min(start + step, total)) for start in range(0, total, step))


def padded_width(longest: int) -> int:
    """Return the length to which attention pads each sentence of a batch."""
    return max(longest, _NARROWEST_PADDING)


def keeps_probabilities(queries: int, keys: int) -> bool:
    """Return whether attention saves its probabilities instead of recomputing them."""
    return queries <= _SHORT and keys <= _SHORT


def attention_floats(keys: int, head_size: int, *, backward: bool) -> int:
    """Return the scratch floats in which one thread of the compiled attention works."""
    padded = round_up(head_size, _VECTOR)
    for_queries = 2 * _VECTOR * padded
    for_keys = round_up(keys, 4) * (_VECTOR + 2 * padded)  # scores, keys and values
    if backward:
        for_keys *= 2  # with their gradients
    return for_queries + for_keys


def row_stride(width: int) -> int:
    """Return the floats that the compiled matmul's buffers have for a row of `width`."""
    return round_up(width, _VECTOR) + _VECTOR


def saved_per_row(kind: str, hidden: int, projected: int) -> int:
    """Return how many activation values a recurrent cell saves for each row."""
    if kind == "lstm":
        return 7 * hidden + 2 * projected
    if kind == "gru":
        return 7 * hidden
    return 2 * hidden


def weight_block(height: int) -> int:
    """Return how many rows of a weight one matmul covers, using even blocks of bounded height."""
    blocks = -(-height // _WEIGHT_BLOCK)
    return -(-height // blocks)


@dataclass(frozen=True)
class Tiling:
    """The row counts that a matmul may have, largest first. An empty tiling allows any count.

    oneDNN compiles a kernel for every shape that it sees and keeps over half a MiB for each.
    Splitting the rows into tiles of a few fixed sizes bounds that cache.
    """

    tiles: tuple[int, ...] = ()

    def pad(self, rows: int) -> int:
        """Round `rows` up to the nearest count that the tiles cover exactly."""
        return round_up(rows, self.tiles[-1]) if self.tiles else rows

    def split(self, rows: int) -> Iterator[slice]:
        """Yield slices of whole tiles, largest first, then a slice of any remaining rows."""
        start = 0
        for tile in self.tiles:
            while rows - start >= tile:
                yield slice(start, start + tile)
                start += tile
        if start < rows:
            yield slice(start, rows)

    def kernels(self, height: int) -> int:
        """Return how many kernels one kind of matmul compiles for a weight of this height."""
        if height % weight_block(height):  # the last block then has another shape
            return 2 * len(self.tiles)
        return len(self.tiles)
