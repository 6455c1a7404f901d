"""Running a forward and backward pass over a micro-batch, to train or to measure its cost."""

import gc
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from scrimp.errors import InputError, ScrimpError
from scrimp.memory._devices import Device, is_out_of_memory
from scrimp.memory._sizes import MIB
from scrimp.memory._tracking import storages
from scrimp.memory._workspace import workspace
from scrimp.train_step._blocks import checkpointed, checkpointing, checkpointing_levels
from scrimp.train_step._choosing import Choice, Cost
from scrimp.train_step._hugging_face import HuggingFaceLoss, every_layer
from scrimp.train_step._precision import exact_bytes, exact_dtype
from scrimp.train_step._rows import RowBatch, copy_of
from scrimp.train_step.interception._calls import BATCH_NORM, Calls, CannotSplit, Traits
from scrimp.train_step.interception._keyed_dropout import RowDropout
from scrimp.train_step.interception._noise import Noise
from scrimp.train_step.offloading._gradients import Sketches
from scrimp.train_step.offloading._offloader import Offloader
from scrimp.train_step.offloading._stream import Stream
from scrimp.train_step.offloading._streamed_blocks import CannotChunk, StreamedBlocks
from scrimp.train_step.offloading._streamed_calls import StreamedCalls
from scrimp.train_step.probing._fake_tensors import FakeTensors, Outgrown, Shapes
from scrimp.train_step.probing._pressure import Check, MemoryChecks, make_room
from scrimp.train_step.probing._probe import OutOfRoom, Probe
from scrimp.train_step.restoring._caches import clear_caches_that_hold
from scrimp.train_step.restoring._generators import same_state
from scrimp.train_step.restoring._hooks import global_hooks
from scrimp.train_step.restoring._snapshot import Snapshot, replaced
from scrimp.utils._pytree import batch_bytes

Loss = Callable[[Any, Any], tuple[Any, ...]]
_Found = TypeVar("_Found")
GAPS = 1.1  # bytes that the allocator holds for each byte of tensors
_SMALL = 16 * MIB  # allowed even over budget, so that the reported minimum is accurate


class Result(NamedTuple):
    """What a pass gives. A loss function returns the first two, and a plug-in's may give more."""

    loss: Tensor  # summed
    terms: Tensor | float  # in that sum; on a GPU the count may stay there
    output: Any = None
    sums: Mapping[str, Tensor | float] = {}  # others that must add up over the micro-batches
    path: int = 0  # see `Calls`


class Pass(NamedTuple):
    """One pass over some rows of a batch."""

    batch: RowBatch
    span: slice
    level: int  # of activation checkpointing
    averages: bool = False  # whether it takes the gradient of the mean loss, and not of the sum
    is_trial: bool = False  # whether its gradients must not reach the batch's own tensors
    stream: int | None = None  # see `Noise`
    chunks: int = 0  # see `Choice`
    is_measured: bool = False

    @property
    def rows(self) -> range:
        return range(self.span.start, self.span.stop)


class Passes:
    """The runner of a model's forward passes and, if it `trains`, its backward passes.

    `model` is what the loss function receives, and `module` is that model without any wrapper.
    """

    def __init__(
        self,
        model: nn.Module,
        module: nn.Module,
        loss: Loss,
        device: Device,
        budget: int,
        offloader: Offloader | None = None,
        *,
        trains: bool,
    ) -> None:
        self.module, self.device, self.trains = module, device, trains
        self.budget, self.ceiling = budget, budget - device.profile.reserve_bytes
        self._model, self._loss = model, loss
        self.levels = checkpointing_levels(module) if trains else [()]
        self.offloader = offloader
        self.sketches: Sketches | None = None  # of the streamed gradients, while `trying`
        self._rowless: set[object] = set()
        self._saved_bytes = 0  # of the blocks' inputs in the last streamed pass
        self.shapes = Shapes()
        self.traits = Traits()
        self.dropout_key: tuple[int, ...] = (0,)
        self.first_row, self.row_step = 0, 1  # where this rank's rows are in a shared batch
        self.copied_bytes = 0  # of the tensors in the model that a pass changes
        self.last_fault = ""  # the error of the last pass that could not be measured
        self.has_run = False  # whether a pass ran without fake tensors, and so loaded its kernels
        self.output_bytes = 0  # the most that `Result.output` was seen to hold for one row

    def begin(self) -> None:
        """Save the state that `undo` restores."""
        if self.offloader:
            self.offloader.begin()
        self.snapshot = self._snapshot()
        self.copied_bytes = batch_bytes(self.snapshot.state.copied)

    def _snapshot(self) -> Snapshot:
        loss = self._loss.mean_loss if isinstance(self._loss, HuggingFaceLoss) else self._loss
        return Snapshot(self.module, [loss, *global_hooks()], self.device)

    @contextmanager
    def undoing(self) -> Iterator[Snapshot]:
        """Undo all that the block changes but the gradients, even in the middle of an update."""
        snapshot = self._snapshot()
        try:
            yield snapshot
        finally:
            snapshot.restore()
            torch.clear_autocast_cache()

    def undo(self) -> None:
        """Restore the state that `begin` saved, and release cached memory."""
        self.snapshot.restore()
        torch.clear_autocast_cache()  # this cache and the workspace may hold fake tensors
        workspace(self.device.torch).release()
        self.device.release_cached()

    def trained_weights(self) -> list[Tensor]:
        return [w for w in self.module.parameters() if w.requires_grad] if self.trains else []

    def trial_gradient(self, weight: Tensor) -> Tensor | None:
        """Return the weight's gradient while `trying`, or the sketch that stands in for it."""
        return self.sketches.of.get(weight, weight.grad) if self.sketches else weight.grad

    def must_stream(self) -> bool:
        """Return whether any weight is offloaded now."""
        return bool(self.offloader and self.offloader.offloaded_bytes("weights"))

    @contextmanager
    def streaming(self, wanted: bool, *, measures: bool = False) -> Iterator[None]:
        """Let code other than a pass run the model forward, a slice of a weight at a time."""
        if not wanted or not self.offloader:
            yield
            return
        with StreamedCalls(stream := Stream(self.offloader, measures=measures)):
            yield
        stream.finish()

    @contextmanager
    def trying(self) -> Iterator[None]:
        """Run a small experiment and then undo it. Raise `OutOfRoom` if it would not fit."""
        self.device.release_cached()
        room = max(_SMALL, int((self.ceiling - self.device.held_bytes()) / GAPS))
        self.sketches = Sketches(self.offloader.store) if self.offloader else None
        try:
            with Probe(room, self.ceiling, self.device, self.shapes, strict=True).watch():
                yield
        finally:
            self.sketches = None
            for weight in self.trained_weights():
                weight.grad = None
            self.undo()

    def forward_only(self, wanted: bool) -> AbstractContextManager[None]:
        """Return a context in which passes compute no gradients, if that is `wanted`."""
        return replaced(self, "trains", self.trains and not wanted)

    def run(self, how: Pass, choice: Choice, room: int | None = None) -> Result:
        """Run a planned pass. If `room` is given, raise `OutOfRoom` instead of allocating more."""
        self.has_run |= bool(how.chunks)  # streamed passes are measured on fake tensors
        with blaming_the_split(how):
            if not self.device.is_host:  # the GPU's allocator keeps to the budget by itself
                with self.device.limited_to(self.budget):
                    return self.execute(how)
            if room is None:
                check = partial(make_room, self.device, choice.burst * choice.nbytes, self.ceiling)
                check()
                return self.execute(how, check)
            probe = Probe(room, self.ceiling, self.device, self.shapes, strict=True)
            with probe.watch():
                return self.execute(how, probe.mark)

    def measure(
        self, batch: RowBatch, rows: int, level: int, room: int, *, exact: bool, chunks: int = 0
    ) -> Cost:
        """Return the cost of a pass over the first `rows` rows, and undo the pass's effects.

        Both the cost and `room` exclude the gradients. Unless `exact`, a cost above `room` may come
        back as infinite.
        """
        how = Pass(batch, slice(0, rows), level, is_trial=True, chunks=chunks, is_measured=True)
        work = partial(self._measure, how)
        return self.probed(work, room, exact=exact, streams=bool(chunks)) or Cost(math.inf)

    def probed(
        self, work: Callable[[Probe], _Found], room: int, *, exact: bool, streams: bool = False
    ) -> _Found | None:
        """Call `work` with a probe of `room` bytes, and undo its effects.

        A GPU's fake tensors take some memory, so work there is either all real or all fake. If it
        does not fit and need not be `exact`, the result is None.
        """
        weights = () if streams else self.module.parameters()
        sizes = (exact_bytes(each) if each.requires_grad else each.nbytes for each in weights)
        fake_bytes = max(sizes, default=0)
        while True:
            strict = room > 0 and not self.device.is_host
            probe = Probe(room, self.ceiling, self.device, self.shapes, strict=strict)
            probe.fakes = FakeTensors(self.device.torch, fake_bytes)
            living = probe.fakes.living
            try:
                return work(probe)
            except Outgrown as signal:
                (fake_bytes,) = signal.args
            except OutOfRoom:
                if not exact:
                    return None
                room = 0
            finally:
                del probe
                self.undo()
                _forget_fakes(living)
            gc.collect()  # an abandoned pass leaves cycles that hold its tensors
            self.device.release_cached()

    def on_device(self, rows: Any, *, detach: bool = True) -> Any:
        """Return a copy of `rows` on the device, which the loss function may change."""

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

    def execute(self, how: Pass, check: Check = lambda: None) -> Result:
        """Run a pass, calling `check` every few MiB, and add its gradients to the weights'."""
        rows: Any = range(self.first_row, 2**62, self.row_step)[how.span]
        keyed = RowDropout(self.dropout_key, rows, self.traits.dropout_layouts)
        noise = Noise(self.device, keyed, how.stream)
        is_split = len(how.rows) < how.batch.count or how.chunks > 1
        guard = self.snapshot.guard
        calls = Calls(self.traits, MemoryChecks(check), noise, guard, is_split=is_split)
        recompute = partial(checkpointed, self.snapshot.generators)
        blocks = self.levels[how.level]
        with (
            torch.set_grad_enabled(self.trains),
            noise.applied_to(self.module),
            calls,
            self._streamed(how, noise) if how.chunks else checkpointing(blocks, recompute),
        ):
            rows = self.on_device(how.batch.rows(how.span), detach=how.is_trial)
            result = _checked(self._loss(self._model, rows))._replace(path=calls.path)
            loss, terms = result.loss, result.terms
            # A mean over nothing is NaN, and so is that mean times its count.
            is_void = isinstance(terms, float) and not terms and not loss.isfinite().all()
            if self.trains and loss.requires_grad and not is_void:
                scale = torch.ones_like(loss) / (divisor(terms) if how.averages else 1)
                # `loss.backward()` would suspend `calls`, which any recomputation has to see again.
                with torch.autocast(self.device.torch.type, enabled=False):
                    torch.autograd.backward([get_gradient_edge(loss)], [scale])
        guard.finish_pass()
        loss = loss.detach().reshape(()).double()
        if isinstance(terms, Tensor):
            loss = loss.masked_fill(loss.isnan() & (terms == 0), 0)
        return result._replace(loss=torch.zeros_like(loss) if is_void else loss)

    def forward(self, rows: Any, noise: Noise) -> Result:
        """Call the loss function as a pass does, but with no plan and no backward pass."""
        guard = self.snapshot.guard
        calls = Calls(self.traits, MemoryChecks(lambda: None), noise, guard, is_split=False)
        with torch.set_grad_enabled(self.trains), noise.applied_to(self.module), calls:
            result = _checked(self._loss(self._model, rows))
        guard.finish_pass()
        return result

    @contextmanager
    def _streamed(self, how: Pass, noise: Noise) -> Iterator[None]:
        """Checkpoint the blocks, and stream the weights and their gradients, inside the context."""
        assert self.offloader is not None
        blocks = self.levels[how.level] if self.trains else ()
        stream = Stream(
            self.offloader,
            blocks,
            sums_gradients=how.chunks > 1,
            measures=how.is_measured,
            sketches=self.sketches,
        )
        call = StreamedBlocks(
            stream, len(how.rows), how.chunks, noise.keyed, self._rowless, self.snapshot.generators
        )
        is_default = isinstance(self._loss, HuggingFaceLoss)
        try:
            with (
                checkpointing(blocks, call),
                replaced(self._loss, "stream", stream) if is_default else nullcontext(),
                StreamedCalls(stream),
            ):
                yield
        except (Exception, CannotSplit) as error:
            if how.chunks == 1 or isinstance(error, ScrimpError) or is_out_of_memory(error):
                raise
            raise CannotChunk from error
        stream.finish()
        self._saved_bytes = call.input_bytes

    def _measure(self, how: Pass, probe: Probe) -> Cost:
        weights = self.trained_weights()
        streamed = set(self.offloader.weights() if self.offloader and how.chunks else ())
        drawn = self.snapshot.generators.own_state()
        try:
            # Every micro-batch but the first finds gradients in place.
            for weight in (weight for weight in weights if weight not in streamed):
                make = probe.fakes.twin if probe.is_fake else torch.zeros_like
                weight.grad = make(weight, dtype=exact_dtype(weight))
            with blaming_the_split(how):
                try:
                    with every_layer(self.module), probe.watch():
                        output_bytes = batch_bytes(self.execute(how, probe.mark).output)
                except Exception as error:
                    is_expected = how.level or probe.is_fake or is_out_of_memory(error)
                    if not is_expected or isinstance(error, OutOfRoom):
                        raise
                    self.last_fault = described(error)
                    return Cost(math.inf)
        finally:
            for weight in weights:
                weight.grad = None
        # Scripted BatchNorm shows only in its operations, which instance norm also uses.
        is_split = len(how.rows) < how.batch.count
        if probe.takes_statistics and is_split and not self.traits.has_instance_norm:
            raise CannotSplit(BATCH_NORM)
        self.traits.depends_on_values |= probe.depends_on_values or how.batch.has_python_numbers
        # What Python draws may choose the layers or the sizes of the next pass.
        self.traits.depends_on_values |= not same_state(drawn, self.snapshot.generators.own_state())
        self.has_run |= not probe.is_fake
        self.output_bytes = max(self.output_bytes, output_bytes // len(how.rows))
        per_operation, per_weight = self.device.profile.pass_flops
        fixed = per_operation * probe.operations + per_weight * sum(w.numel() for w in weights)
        burst = min(1, probe.burst_bytes / max(1, probe.cost_bytes)) if probe.sees_everything else 1
        saved = self._saved_bytes if how.chunks else 0
        return Cost(probe.cost_bytes, burst, probe.flops, fixed, saved)


@contextmanager
def blaming_the_split(how: Pass) -> Iterator[None]:
    """Turn an error in a pass over part of a batch into `CannotSplit`.

    Code that works on a whole batch may fail on part of it, as `squeeze()` does on one row.
    """
    try:
        yield
    except Exception as error:
        rows = len(how.rows)
        if rows == how.batch.count or isinstance(error, ScrimpError) or is_out_of_memory(error):
            raise
        raise CannotSplit(f"a pass over {rows} of its rows fails ({described(error)})") from None


def divisor(count: Tensor | float) -> Tensor | float:
    """Return `count`, or 1 in place of 0."""
    return count + (count == 0)


def described(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"


def _checked(result: Any) -> Result:
    """Validate what a loss function returned."""
    if isinstance(result, Result) or (isinstance(result, tuple | list) and len(result) == 2):
        given = Result(*result)
        loss, count = given.loss, given.terms
        if isinstance(loss, Tensor) and loss.numel() == 1:
            if isinstance(count, Tensor) and count.is_cuda and count.numel() == 1:
                return given._replace(terms=count.detach().reshape(()).double())
            # Avoid `item`, which a probe treats as a sign of data-dependent sizes.
            number = count.tolist() if hasattr(count, "tolist") else count
            if isinstance(number, int | float) and number >= 0:
                return given._replace(terms=float(number))
    raise InputError(
        "loss= must return the loss summed over the micro-batch, and how many terms that sum has, "
        'as in: F.cross_entropy(model(x), y, reduction="sum"), len(y)'
    )


def _forget_fakes(living: Collection[object]) -> None:
    if living:
        clear_caches_that_hold(lambda tensor: any(each in living for each in storages(tensor)))
