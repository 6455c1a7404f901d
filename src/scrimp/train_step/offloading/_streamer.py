"""Running a model whose weights are offloaded."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from scrimp.errors import ScrimpError
from scrimp.memory._devices import is_out_of_memory
from scrimp.train_step._blocks import Block, checkpointing
from scrimp.train_step._replaying import PassContext
from scrimp.train_step.interception._calls import CannotSplit
from scrimp.train_step.offloading._gradients import Sketches
from scrimp.train_step.offloading._offloader import Offloader
from scrimp.train_step.offloading._stream import Stream
from scrimp.train_step.offloading._streamed_blocks import CannotChunk, StreamedBlocks
from scrimp.train_step.offloading._streamed_calls import StreamedCalls


class Streaming(NamedTuple):
    """How one pass streams its weights. `measures` and `sketches` are as for `Stream`."""

    streamer: "Streamer"
    chunks: int  # of rows, which each block takes in turn
    measures: bool = False
    sketches: Sketches | None = None


class Streamer:
    """Gives each pass a stream of its own, and keeps what one pass learns for the next."""

    def __init__(self, offloader: Offloader) -> None:
        self.offloader = offloader
        self.product_bytes = 0  # the most disk space that a pass's kept products have taken
        self._rowless: set[object] = set()

    @contextmanager
    def for_pass(
        self,
        how: Streaming,
        blocks: Sequence[Block],
        rows: int,
        context: PassContext,
        *,
        in_pieces: bool,
    ) -> Iterator[Stream]:
        """Checkpoint the blocks, and stream the weights and their gradients, inside the context."""
        stream = Stream(
            self.offloader,
            blocks,
            sums_gradients=how.chunks > 1,
            measures=how.measures,
            sketches=how.sketches,
        )
        # Pieces have other heights than the pass, so they say nothing of which arguments have rows.
        rowless = set() if in_pieces else self._rowless
        caller = StreamedBlocks(stream, rows, how.chunks, rowless, context)
        try:
            with checkpointing(blocks, caller), StreamedCalls(stream):
                yield stream
        except (Exception, CannotSplit) as error:
            has_other_cause = isinstance(error, ScrimpError) or is_out_of_memory(error)
            if how.chunks == 1 or has_other_cause:
                raise
            raise CannotChunk from error
        self.product_bytes = max(self.product_bytes, stream.products.most_bytes)
        stream.finish()

    @contextmanager
    def for_inference(self, *, measures: bool = False) -> Iterator[None]:
        """Let code other than a pass run the model forward, a slice of a weight at a time."""
        stream = Stream(self.offloader, measures=measures)
        with StreamedCalls(stream):
            yield
        stream.finish()
