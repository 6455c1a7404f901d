"""Running a forward and backward pass over a micro-batch."""

import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from scrimp.errors import ScrimpError
from scrimp.memory._devices import is_out_of_memory
from scrimp.train_step._blocks import checkpointed, checkpointing, checkpointing_levels
from scrimp.train_step._budget import UNLIMITED, Budget
from scrimp.train_step._data_parallel import unwrapped
from scrimp.train_step._hugging_face import without_own_checkpointing
from scrimp.train_step._losses import Loss, Result, checked, divisor
from scrimp.train_step._pieces import WHOLE, Pieces
from scrimp.train_step._replaying import PassContext, backward, described
from scrimp.train_step._rollback import Rollback
from scrimp.train_step._rows import RowBatch, copy_of
from scrimp.train_step.caching._deferring import caching
from scrimp.train_step.interception._calls import Calls, CannotSplit, Traits
from scrimp.train_step.interception._keyed_dropout import RowDropout
from scrimp.train_step.interception._noise import Noise
from scrimp.train_step.long_rows._chunking import LongRows
from scrimp.train_step.long_rows._transformers import Transformer
from scrimp.train_step.offloading._shelf import Shelf
from scrimp.train_step.offloading._stream import Stream
from scrimp.train_step.offloading._streamer import Streamer, Streaming
from scrimp.train_step.probing._fake_tensors import Shapes
from scrimp.train_step.probing._pressure import Check, MemoryChecks, make_room
from scrimp.train_step.probing._probe import Probe
from scrimp.train_step.restoring._snapshot import Snapshot

Key = tuple[int, ...]  # decides the dropout masks of an update

NO_KEY: Key = (0,)  # for passes that drop nothing, or whose masks do not matter


class RowLayout(NamedTuple):
    """Where a model's rows are. Dropout is keyed by a row's number in the batch of all ranks."""

    first: int = 0  # the number of this rank's first row
    step: int = 1  # from one of its rows to the next
    come_first: bool = False  # whether rows are known to be the first dimension in every layer


class Pass(NamedTuple):
    """One pass over some rows of a batch."""

    batch: RowBatch
    span: slice
    level: int  # of activation checkpointing
    streaming: Streaming | None = None
    averages: bool = False  # whether it takes the gradient of the mean loss, and not of the sum
    weight: float | None = None  # of each row's loss; a pass that has one counts rows, not terms
    is_trial: bool = False  # whether its gradients must not reach the batch's own tensors
    forward_only: bool = False
    noise_stream: int | None = None  # see `Noise`
    pieces: Pieces = WHOLE
    measures: bool = False  # whether only its memory matters, so that it may skip work

    @property
    def rows(self) -> range:
        return range(self.span.start, self.span.stop)

    @property
    def is_whole(self) -> bool:
        return len(self.rows) == self.batch.count

    @property
    def chunks(self) -> int:
        return self.streaming.chunks if self.streaming else 0

    def measuring(self) -> "Pass":
        streaming = self.streaming and self.streaming._replace(measures=True)
        return self._replace(streaming=streaming, is_trial=True, measures=True)


class Passes:
    """The runner of a model's forward passes and, if it `trains`, its backward passes.

    The loss receives `model`, and `module` is that model without any wrapper.

    Attributes:
        saved_bytes: The most that the last pass kept for later, of what could be offloaded.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: Loss,
        budget: Budget,
        layout: RowLayout | None = None,
        *,
        trains: bool,
    ) -> None:
        self._model = model
        self._layout = layout or RowLayout()
        self.module = unwrapped(model)
        self.loss = loss
        self.budget = budget
        self.device = budget.device
        self.trains = trains
        self.levels = checkpointing_levels(self.module) if trains else [()]
        self.streamer = Streamer(budget.offloader) if budget.offloader else None
        self.rollback = Rollback(self.module, loss, budget.device)
        self.shapes = Shapes()
        self.traits = Traits(dropout_layouts={} if self._layout.come_first else None)
        self.dropout_key = NO_KEY
        self.saved_bytes = 0

    def with_loss(self, loss: Loss) -> "Passes":
        """Return the same passes for an experiment with another loss, whose rows may be others."""
        other = copy.copy(self)
        other.loss = loss
        other.traits = Traits()
        return other

    @property
    def snapshot(self) -> Snapshot:
        return self.rollback.snapshot

    @property
    def level_with_most_blocks(self) -> int:
        """The checkpointing level for streaming, which holds one block's weights at a time."""
        return max(range(len(self.levels)), key=lambda level: len(self.levels[level]))

    def begin(self, key: Key = NO_KEY) -> None:
        """Start an update, and save the state to which `rollback` goes back."""
        self.dropout_key = key
        if self.budget.offloader:
            self.budget.offloader.begin()
        self.rollback.save()

    def trained_weights(self) -> list[Tensor]:
        if not self.trains:
            return []
        return [weight for weight in self.module.parameters() if weight.requires_grad]

    def must_stream(self) -> bool:
        """Return whether any weight is offloaded now."""
        offloader = self.budget.offloader
        return offloader is not None and offloader.offloaded_bytes("weights") > 0

    def streaming(self, chunks: int) -> Streaming | None:
        """Return how to stream a pass in `chunks` chunks. 0 stands for a pass that does not."""
        if not chunks:
            return None
        assert self.streamer is not None
        return Streaming(self.streamer, chunks)

    def reaching_weights(self) -> AbstractContextManager[None]:
        """Return a context in which other code can run the model, wherever its weights are."""
        if self.streamer and self.must_stream():
            return self.streamer.for_inference()
        return nullcontext()

    def run(self, how: Pass, burst_bytes: float, room: int | None = None) -> Result:
        """Run a planned pass, which allocates up to `burst_bytes` between two memory checks.

        If `room` is given, raise `OutOfRoom` instead of allocating more than that in all.
        """
        ceiling = self.budget.ceiling
        with blaming_the_split(how):
            if not self.device.is_host:  # the GPU's allocator keeps to the budget by itself
                with self.device.limited_to(self.budget.nbytes):
                    return self.execute(how)
            if room is None:
                check = partial(make_room, self.device, burst_bytes, ceiling)
                check()
                return self.execute(how, check)
            probe = Probe(room, ceiling, self.device, self.shapes, strict=True)
            with probe.watch():
                return self.execute(how, probe.mark)

    def execute(self, how: Pass, check: Check = lambda: None) -> Result:
        """Run a pass, calling `check` every few MiB, and add its gradients to the weights'."""
        trains = self.trains and not how.forward_only
        numbers: Any = range(self._layout.first, UNLIMITED, self._layout.step)[how.span]
        keyed = RowDropout(self.dropout_key, numbers, self.traits.dropout_layouts)
        noise = Noise(self.device, keyed, how.noise_stream)
        context = self._context(how, keyed)
        is_split = not how.is_whole or how.chunks > 1
        guard = self.snapshot.guard
        calls = Calls(self.traits, MemoryChecks(check), noise, guard, is_split=is_split)
        with (
            torch.set_grad_enabled(trains),
            noise.applied_to(self.module),
            calls,
            without_own_checkpointing(self.module) if self._recomputes(how) else nullcontext(),
            self._checkpointing(how, context, trains=trains) as stream,
            self._in_chunks(how.pieces, context) as long_rows,
            caching(how.pieces, context) as end_forward,
        ):
            rows = self.on_device(how.batch.rows(how.span), detach=how.is_trial)
            result = checked(self.loss(self._model, rows, stream))._replace(path=calls.path)
            del rows  # a model may have left its outputs there
            end_forward(result)
            if long_rows:
                long_rows.has_loss = True
            if how.weight is not None:
                result = result._replace(terms=float(len(how.rows)))
            is_void = _is_void(result)
            if trains and result.loss.requires_grad and not is_void:
                self._backward(result, how)
        guard.finish_pass()
        self.saved_bytes = context.shelf.most_bytes
        return _detached(result, is_void=is_void)

    def _recomputes(self, how: Pass) -> bool:
        return bool(how.pieces or (how.streaming and self.levels[how.level]))

    def _context(self, how: Pass, keyed: RowDropout) -> PassContext:
        offloader = how.streaming.streamer.offloader if how.streaming else self.budget.offloader
        where = self.device.torch
        shelf = Shelf(where, offloader, measures=how.measures)
        return PassContext(where, keyed, self.snapshot.generators, shelf, how.measures)

    def forward(self, rows: Any, noise: Noise) -> Result:
        """Call the loss as a pass does, but with no plan and no backward pass."""
        guard = self.snapshot.guard
        calls = Calls(self.traits, MemoryChecks(lambda: None), noise, guard, is_split=False)
        with torch.set_grad_enabled(self.trains), noise.applied_to(self.module), calls:
            result = checked(self.loss(self._model, rows, None))
        guard.finish_pass()
        return result

    def on_device(self, rows: Any, *, detach: bool = True) -> Any:
        """Return a copy of `rows` on the device, which the loss may change."""

        def copy(tensor: Tensor) -> Tensor:
            if detach and tensor.requires_grad:
                tensor = tensor.detach().requires_grad_()
            if tensor.device == self.device.torch:
                return tensor.clone()
            if self.device.is_host:
                return tensor
            if tensor.is_cpu and tensor.layout == torch.strided:  # so that the host need not wait
                tensor = tensor.contiguous().pin_memory()
            return tensor.to(self.device.torch, non_blocking=True)

        return copy_of(rows, copy)

    def _checkpointing(
        self, how: Pass, context: PassContext, *, trains: bool
    ) -> AbstractContextManager[Stream | None]:
        blocks = self.levels[how.level]
        if how.streaming is None:
            return checkpointing(blocks, partial(checkpointed, context.generators))
        if not trains:  # nothing is saved, and all the weights go by slices
            blocks = ()
        streamer = how.streaming.streamer
        rows = len(how.rows)
        return streamer.for_pass(how.streaming, blocks, rows, context, in_pieces=bool(how.pieces))

    def _in_chunks(
        self, pieces: Pieces, context: PassContext
    ) -> AbstractContextManager[LongRows | None]:
        transformer = Transformer.inside(self.module) if pieces.positions else None
        if transformer is None:
            return nullcontext()
        return LongRows(transformer, pieces, context).applied()

    def _backward(self, result: Result, how: Pass) -> None:
        count = divisor(result.terms) if how.averages else 1
        scale = torch.ones_like(result.loss) / count
        if how.weight is not None:
            scale = scale * how.weight
        backward([result.loss], [scale])


@contextmanager
def blaming_the_split(how: Pass) -> Iterator[None]:
    """Turn an error in a pass over part of a batch into `CannotSplit`.

    Code that works on a whole batch may fail on part of it, as `squeeze()` does on one row.
    """
    try:
        yield
    except Exception as error:
        if how.is_whole or isinstance(error, ScrimpError) or is_out_of_memory(error):
            raise
        rows = len(how.rows)
        raise CannotSplit(f"a pass over {rows} of its rows fails ({described(error)})") from None


def _is_void(result: Result) -> bool:
    """A mean over nothing is NaN, and so is that mean times its count."""
    counts_nothing = isinstance(result.terms, float) and not result.terms
    return counts_nothing and not result.loss.isfinite().all()


def _detached(result: Result, *, is_void: bool) -> Result:
    """Return the result with its loss as one number in fp64, which is 0 if it counts nothing."""
    loss = result.loss.detach().reshape(()).double()
    if isinstance(result.terms, Tensor):  # a GPU's count, for which the host does not wait
        loss = loss.masked_fill(loss.isnan() & (result.terms == 0), 0)
    if is_void:
        loss = torch.zeros_like(loss)
    return result._replace(loss=loss)
