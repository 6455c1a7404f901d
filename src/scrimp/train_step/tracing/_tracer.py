"""Running each operator of a pass on ghosts, and following the rows through it."""

import re
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scrimp.memory._operators import in_place_result, is_composite, written_in
from scrimp.memory._tracking import intercepting
from scrimp.train_step.probing._fake_tensors import Shapes
from scrimp.train_step.tracing._dependence import Along, Crossed, Dependence
from scrimp.train_step.tracing._facts import Facts, Findings
from scrimp.train_step.tracing._ghosts import TABLES, Ghost, ghost_like, twin_of
from scrimp.train_step.tracing._operation import Operation
from scrimp.train_step.tracing._pointwise import note_each_rows_range, penalty_scale
from scrimp.train_step.tracing._reads import Reads
from scrimp.train_step.tracing._rewrites import REWRITES
from scrimp.train_step.tracing._rules import is_blank, rule_for
from scrimp.utils._pytree import map_tensors, tensors_in

# What follows from the batch alone is really computed, because it decides branches, indices and
# counts. These limits are in elements. The second is for a result no larger than its operands.
SMALL = 2**16
LARGEST_REAL = 2**19
_LARGEST_COMPARED = 2**12  # elements of one row, in a tensor that was made outside torch
# These share their operand's memory, although their schemas do not say so.
_HIDDEN_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")
_SIZED_BY_VALUES = ("nonzero", "repeat_interleave", "_pack_padded_sequence")
_WITH_WEIGHT_GRADIENTS = {
    f"{name}_backward"
    for name in ("convolution", "native_layer_norm", "native_group_norm", "native_batch_norm")
}
_FUSED_DROPOUT = re.compile("attention|rnn")  # tagged as random even when their rate is 0


class Untraceable(Exception):
    """An operator's result has no known shape."""


class Tracer:
    """The dispatch mode of one pass over `facts.rows`."""

    def __init__(
        self,
        facts: Facts,
        findings: Findings,
        reads: Reads,
        shapes: Shapes,
        device: torch.device,
    ) -> None:
        self._facts = facts
        self._findings = findings
        self._reads = reads
        self._shapes = shapes
        self._device = device

    def watch(self) -> AbstractContextManager[object]:
        return intercepting(self._run)

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = func.overloadpacket.__name__
        if name == "lift_fresh":  # torch announces a tensor made of Python's data so
            self._note_from_python(Operation(func, args, kwargs, self._facts, self._findings))
            return args[0]
        if is_composite(func):  # in inference mode, these come whole
            with self.watch():
                return func.decompose(*args, **kwargs)
        if func.is_view or name in _HIDDEN_VIEWS or torch.Tag.inplace_view in func.tags:
            return self._view(func, args, kwargs)
        op = Operation(func, args, kwargs, self._facts, self._findings)
        if name in ("_local_scalar_dense", "equal"):
            return self._reads.scalar(op)
        if op.name in _SIZED_BY_VALUES:
            self._findings.note_size_from_values()
        if op.name in REWRITES:
            with self.watch():
                result = REWRITES[op.name](op)
            if result is not NotImplemented:
                return result
        result = self._result(op, args, kwargs)
        first = result[0] if isinstance(result, tuple) else result
        self._follow(op, tensors_in([result, written_in(func, args, kwargs)]), first)
        return result

    def _view(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        x = args[0]
        self._facts.of(x)  # a view of a weight would not show what it is
        if not isinstance(x, Ghost):
            return func(*args, **kwargs)
        result = func(*map_tensors(args, twin_of), **kwargs)
        if torch.Tag.inplace_view in func.tags:
            x.follow_twin()
            return x
        return map_tensors(result, lambda twin: Ghost(twin, x.device))

    def _result(self, op: Operation, args: Any, kwargs: dict[str, Any]) -> Any:
        """Compute the result if that is possible and cheap, or else return ghosts."""
        func = op.func
        has_values = all(map(op.has_values, op.operands))
        written = written_in(func, args, kwargs)
        if written:
            targets = tensors_in(written)
            if has_values and all(_is_real(op, target) for target in targets):
                return func(*args, **kwargs)
            for target in targets:
                self._facts.of(target).lose_values()
            return in_place_result(func, written)

        if op.name == "nonzero" and not (has_values and _is_real(op, op["self"])):
            return self._some_indices(op)
        predicted = self._shapes.of(func, args, kwargs)
        if predicted is None:
            return self._by_running(op, args, kwargs)
        templates = predicted[0]
        if _is_cheap(op, tensors_in(templates)):
            if has_values:
                return func(*args, **kwargs)
            if is_blank(op):
                return func(*map_tensors(args, self._blank_like), **kwargs)
        return map_tensors(templates, lambda each: ghost_like(each, self._device_of(op)))

    def _by_running(self, op: Operation, args: Any, kwargs: dict[str, Any]) -> Any:
        """Find the shapes of an operator that has no meta kernel, such as `unique`, on zeros."""
        if any(each.numel() > LARGEST_REAL for each in op.operands):
            raise Untraceable(f"{op.func} is too large to try out")

        def real(tensor: Tensor) -> Tensor:
            if op.has_values(tensor):
                return tensor
            return self._blank_like(tensor).clone()

        args, kwargs = map_tensors([args, kwargs], real)
        return op.func(*args, **kwargs)

    def _some_indices(self, op: Operation) -> Tensor:
        """Stand in for `nonzero` with one element of each row."""
        mask = op["self"]
        along = op.dependence(mask)
        if not isinstance(along, Along) or along.dim is None:
            count = min(1, mask.numel())
            return torch.zeros(count, mask.dim(), dtype=torch.long, device=mask.device)
        _, firsts = np.unique(along.labels, return_index=True)
        indices = np.zeros((len(firsts), mask.dim()), np.int64)
        indices[:, along.dim] = np.sort(firsts) * along.repeat
        return torch.from_numpy(indices).to(mask.device)

    def _blank_like(self, tensor: Tensor) -> Tensor:
        return torch.zeros((), dtype=tensor.dtype, device=self._place(tensor)).expand(tensor.shape)

    def _device_of(self, op: Operation) -> torch.device:
        """Return where the results would be. A number on the host may meet a tensor on a GPU."""
        asked_for: torch.device | None = op.given.get("device")
        if asked_for is not None:
            return asked_for
        cards = (place for place in map(self._place, op.operands) if place.type != "cpu")
        return next(cards, torch.device("cpu"))

    def _place(self, tensor: Tensor) -> torch.device:
        """An offloaded weight is on the host, but computes on the device."""
        is_weight = self._facts.of(tensor).is_from_weights and not isinstance(tensor, Ghost)
        return self._device if is_weight else tensor.device

    def _follow(self, op: Operation, results: list[Tensor], first: object) -> None:
        """Record what each result depends on. `first` is the operator's main result."""
        if not results:
            return
        op.set_result(results[0])
        if _draws_an_array(op):
            self._findings.note_draw(op.result.shape)
        found = rule_for(op.func)(op) if op.dependent else None
        is_from_weights = not is_blank(op) and any(map(op.is_from_weights, op.operands))
        is_a_penalty = found is None and is_from_weights and op.result.numel() == 1
        scale = penalty_scale(op) if is_a_penalty else 1.0
        is_likely_true = op.name in ("all", "_is_all_true")
        distinct = {id(result): result for result in results}
        for result in distinct.values():
            # The later results of a backward operator are a weight's gradients, summed over rows.
            is_of_a_weight = result is not first and op.name in _WITH_WEIGHT_GRADIENTS
            own = Crossed() if found and is_of_a_weight else found
            self._facts.write(result, _fitted(own, result, op.name))
            fact = self._facts.of(result)
            fact.note_result(
                is_from_weights=is_from_weights, scale=scale, is_likely_true=is_likely_true
            )
            depends_on_nothing = not (found or fact.is_from_weights or fact.contents)
            if isinstance(result, Ghost) and depends_on_nothing:
                TABLES.add(result.twin.untyped_storage())

    def _note_from_python(self, op: Operation) -> None:
        """A tensor made of Python's data may hold the rows', which no operator has shown."""
        (tensor,) = op.operands
        if not self._reads.has_python_data or tensor.numel() < 2 or tensor.is_complex():
            return
        rows = self._facts.rows
        is_small = tensor[0].numel() <= _LARGEST_COMPARED and tensor.numel() <= LARGEST_REAL
        is_compared = is_small and (tensor.is_floating_point() or tensor.dim() == 1)
        contents = hash(op.values(tensor).tobytes()) if is_small else 0
        # A table may have as many entries as a pair has rows. It was in the whole's trace too.
        holds_the_rows = len(tensor) == len(rows) and contents not in self._facts.tables
        if holds_the_rows:
            along = Along(0, np.array(rows))
            self._facts.write(tensor, along)
            if is_compared:  # token ids are not, as their padding depends on the other rows
                note_each_rows_range(op, tensor, along)
        elif is_small and tensor.is_floating_point():
            self._facts.note_table(contents)
            self._findings.note_constant(contents, rows)


def _is_real(op: Operation, tensor: Tensor) -> bool:
    """Return whether a tensor has values, and is small enough to compute with."""
    return tensor.numel() <= LARGEST_REAL and op.has_values(tensor)


def _is_cheap(op: Operation, results: list[Tensor]) -> bool:
    largest = max((result.numel() for result in results), default=0)
    given = sum(operand.numel() for operand in op.operands)
    return largest <= SMALL or largest <= min(given, LARGEST_REAL)


def _draws_an_array(op: Operation) -> bool:
    """Every micro-batch draws the same single number, but an array's shape may follow the rows."""
    is_random = torch.Tag.nondeterministic_seeded in op.func.tags
    return is_random and op.result.numel() > 1 and not _FUSED_DROPOUT.search(op.name)


def _fitted(found: Dependence, result: Tensor, name: str) -> Dependence:
    """Return the dependence of one result, and name the operator if the rows meet in it."""
    if isinstance(found, Along) and found.dim is not None:
        has_room = found.dim < result.dim() and result.shape[found.dim] == found.size
        if not has_room:
            found = Crossed()
    if isinstance(found, Crossed) and not found.where:
        return Crossed(f"in the operator {name.strip('_')}")
    return found
