"""Finding the modules whose calls may go in parts, although the loss needs the whole batch."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from scrimp.errors import InputError
from scrimp.train_step._blocks import Block
from scrimp.train_step._choosing import Choice
from scrimp.train_step._choosing_pieces import Leeway
from scrimp.train_step._losses import Loss, Result
from scrimp.train_step._measuring import Meter
from scrimp.train_step._passes import Pass, Passes
from scrimp.train_step._pieces import Pieces, WholeCalls
from scrimp.train_step._rows import RowBatch
from scrimp.train_step.interception._calls import CannotSplit
from scrimp.train_step.offloading._stream import Stream
from scrimp.train_step.probing._probe import Probe
from scrimp.train_step.proving._proof import SplitProof
from scrimp.train_step.proving._structure import StructureProof
from scrimp.train_step.restoring._values import is_changing
from scrimp.utils._patching import replaced
from scrimp.utils._pytree import leaves_in, map_tensors, tensors_in

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_PLAIN = (Tensor, bool, int, float, str, type(None), tuple, list, dict)  # the last three are empty


@dataclass
class _Seen:
    """A call that the loss has made, with the calls inside it."""

    module: nn.Module
    inputs: list[Any]  # its positional and its keyword arguments
    inner: list["_Seen"] = field(default_factory=list)
    has_returned: bool = False


class CallProof:
    """Each call is traced as a split of rows is. Then the pass's numbers are checked too."""

    def __init__(self, passes: Passes, meter: Meter) -> None:
        self._passes = passes
        self._meter = meter
        self._structures: dict[nn.Module, tuple[_OutputsSum, StructureProof]] = {}
        self._numbers: dict[Hashable, SplitProof] = {}

    def leeway(self, batch: RowBatch) -> Leeway | None:
        """Return the outermost modules that keep their rows apart, or None if there are none."""
        outermost = self._rehearsed(batch)
        calls = defaultdict(list)
        for seen in _all_of(outermost):
            calls[seen.module].append(seen)
        heights = dict(self._chosen(outermost, calls))
        if not heights:
            return None
        names = {module: name for name, module in self._passes.module.named_modules()}
        cached = tuple(Block(names.get(m) or type(m).__name__, m) for m in heights)
        return Leeway(Pieces(cached, rows=1), max(heights.values()), 0)

    def check_numbers(self, batch: RowBatch, choice: Choice) -> None:
        """Raise `WholeCalls` unless a few rows give the same loss and gradient in parts."""
        passes = self._passes
        cached = choice.pieces.cached
        grouping = _Grouping(passes.loss, batch) if batch.unsplittable else None
        if grouping:
            passes = passes.with_loss(grouping)
            batch = grouping.grouped(batch)
        key = cached, grouping and grouping.sizes
        if key not in self._numbers:
            self._numbers[key] = SplitProof(passes, partial(_in_parts, cached))
        try:
            self._numbers[key].check(batch, choice)
        except CannotSplit as obstacle:
            reason = str(obstacle).partition(", so ")[0]
            raise WholeCalls(reason) from None

    def _chosen(
        self, outermost: list[_Seen], calls: dict[nn.Module, list[_Seen]]
    ) -> Iterator[tuple[nn.Module, int]]:
        """Yield each module with the most rows that it was given, or else look inside it."""
        blocks = {block.module for level in self._passes.levels for block in level}
        for module in dict.fromkeys(seen.module for seen in outermost):
            height = self._height_if_apart(module, calls[module])
            if height:
                yield module, height
            elif module not in blocks:
                inner = [each for seen in calls[module] for each in seen.inner]
                yield from self._chosen(inner, calls)

    def _height_if_apart(self, module: nn.Module, calls: list[_Seen]) -> int:
        if not all(seen.has_returned for seen in calls) or not _may_keep_rows_apart(module):
            return 0
        if module not in self._structures:
            loss = _OutputsSum(module)
            self._structures[module] = loss, StructureProof(self._passes.with_loss(loss))
        loss, proof = self._structures[module]
        heights = {}
        try:
            for seen in calls:
                inputs = RowBatch(seen.inputs)
                form = inputs.count, inputs.row_shape, repr(sorted(seen.inputs[1]))
                if inputs.count > 1 and not inputs.unsplittable and form not in heights:
                    proof.expire()
                    proof.check(loss.batch_for(inputs))
                    heights[form] = inputs.count
        except (CannotSplit, InputError):
            return 0
        return max(heights.values(), default=0)

    def _rehearsed(self, batch: RowBatch) -> list[_Seen]:
        """Run the loss on fake tensors, and return the outermost calls that it made."""
        passes = self._passes
        streaming = passes.streaming(int(passes.must_stream()))
        how = Pass(batch, slice(0, batch.count), 0, streaming, is_trial=True, forward_only=True)

        def rehearse(probe: Probe) -> list[_Seen]:
            levels: list[list[_Seen]] = [[]]
            with ExitStack() as stack:
                for module in filter(_has_layers, passes.snapshot.modules):
                    forward = partial(_noted, levels, module, module.forward)
                    stack.enter_context(replaced(module, "forward", forward))
                # The loss may fail on fake values, but has called the model by then.
                with suppress(Exception), probe.watch():
                    passes.execute(how.measuring())
            return levels[0]

        return self._meter.probed(rehearse, 0, exact=True, streams=bool(streaming)) or []


class _OutputsSum:
    """A loss that can be split only if each output of a module has the call's rows, in order."""

    chunked = False
    whole_because = None

    def __init__(self, module: nn.Module) -> None:
        self.function = module
        self._row_shapes: list[object] | None = None

    def prepare(self, on_two_rows: object) -> None:
        """There is only one way to compute it."""

    def costliest(self, batch: RowBatch) -> RowBatch:
        return batch

    def batch_for(self, inputs: RowBatch) -> RowBatch:
        """Add a number for each row. An output that mixes or moves its rows meets another's."""
        self._row_shapes = None
        return RowBatch([inputs.batch, torch.ones(inputs.count, 1, device="cpu")])

    def __call__(self, model: Any, rows: Any, stream: Stream | None) -> Result:
        (args, kwargs), marks = rows
        given = tensors_in(rows)
        outcome = [self.function.forward(*args, **kwargs), args, kwargs]
        if not all(isinstance(leaf, _PLAIN) for leaf in leaves_in(outcome[0])):
            raise CannotSplit("its output holds objects that cannot be joined")
        outputs = [out for out in tensors_in(outcome) if not any(out is each for each in given)]
        count = len(marks)
        if not outputs or not all(out.dim() and len(out) % count == 0 for out in outputs):
            raise CannotSplit("one of its outputs has no rows")
        row_shapes: list[object] = [(len(out) // count, *out.shape[1:]) for out in outputs]
        if self._row_shapes not in (None, row_shapes):
            raise CannotSplit("the shapes of its outputs depend on which rows it is given")
        self._row_shapes = row_shapes
        terms = [(out.reshape(count, -1) * marks).sum() for out in outputs]
        return Result(sum(terms[1:], terms[0]), count)


class _Grouping:
    """A loss on a batch whose tensors differ in height, such as queries and their passages.

    Each tensor is folded into the same number of groups, so that a few groups make a small batch.
    """

    def __init__(self, loss: Loss, batch: RowBatch) -> None:
        self._loss = loss
        self.function = loss.function
        self.chunked = loss.chunked
        self.whole_because = loss.whole_because
        heights = [len(each) if each.dim() else 1 for each in tensors_in(batch.batch)]
        self._groups = math.gcd(*(height for height in heights if height > 1))
        if self._groups < 2 or len(set(heights) - {1}) < 2:
            raise WholeCalls("no part of this batch is a batch, on which that could be checked")
        self.sizes = tuple(height // self._groups for height in heights)  # 0 if it is not folded

    def grouped(self, batch: RowBatch) -> RowBatch:
        folded = self._each(batch.batch, lambda x: x.reshape(self._groups, -1, *x.shape[1:]))
        return RowBatch(folded)

    def prepare(self, on_two_rows: object) -> None:
        """The loss itself has been prepared."""

    def costliest(self, batch: RowBatch) -> RowBatch:
        return batch

    def __call__(self, model: Any, rows: Any, stream: Stream | None) -> tuple[Any, ...]:
        return self._loss(model, self._each(rows, lambda x: x.flatten(0, 1)), stream)

    def _each(self, batch: Any, change: Callable[[Tensor], Tensor]) -> Any:
        sizes = iter(self.sizes)
        return map_tensors(batch, lambda tensor: change(tensor) if next(sizes) else tensor)


def _in_parts(cached: tuple[Block, ...], whole: Pass, first_part: int) -> list[Pass]:
    """Parts of unequal sizes, the last of one row, show the most."""
    return [whole._replace(pieces=Pieces(cached, rows=max(1, whole.batch.count - first_part)))]


def _noted(
    levels: list[list[_Seen]],
    module: nn.Module,
    forward: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    seen = _Seen(module, map_tensors([args, kwargs], _stand_in))
    levels[-1].append(seen)
    levels.append(seen.inner)
    try:
        result = forward(*args, **kwargs)
    finally:
        levels.pop()
    seen.has_returned = True
    return result


def _stand_in(tensor: Tensor) -> Tensor:
    """Ids and masks choose a model's path. Other values do not matter, and would take room."""
    if not tensor.is_floating_point() or tensor.layout != torch.strided:
        return tensor
    return tensor.new_zeros(()).expand(tensor.shape)


def _all_of(calls: list[_Seen]) -> Iterator[_Seen]:
    for seen in calls:
        yield seen
        yield from _all_of(seen.inner)


def _has_layers(module: nn.Module) -> bool:
    """A single layer saves only its input for backward, so parts would gain nothing."""
    if isinstance(module, torch.jit.ScriptModule):  # no mode sees its calls
        return False
    return sum(weight.dim() > 1 for weight in module.parameters()) > 1


def _may_keep_rows_apart(module: nn.Module) -> bool:
    """Rule out what needs no trace. A weight that a pass changes would differ in backward."""
    has_batch_norm = any(isinstance(m, _BATCH_NORMS) and m.training for m in module.modules())
    return not has_batch_norm and not any(map(is_changing, module.parameters()))
