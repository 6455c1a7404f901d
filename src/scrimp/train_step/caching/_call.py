"""One call of a module that goes in parts of its rows, with the steps that follow it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from scrimp.train_step._pieces import WholeCalls
from scrimp.train_step._replaying import Autocast, PassContext, Start, backward, blaming
from scrimp.train_step._rows import RowBatch
from scrimp.train_step.caching._row_wise import RowWise
from scrimp.train_step.interception._windows import Window
from scrimp.utils._pytree import map_tensors, tensors_in

Node = int  # the number of one of the module's outputs, or of a step's result


class _Rows(NamedTuple):
    """An operand from outside the call, of which each part takes its own rows."""

    whole: Tensor


class _Result(NamedTuple):
    """An operand that the call or an earlier step gives."""

    node: Node


class _Step(NamedTuple):
    func: Callable[..., Any]
    args: list[Any]
    kwargs: dict[str, Any]
    has_grad: bool
    autocast: Autocast

    def operands(self) -> list[Any]:
        return [*self.args, *self.kwargs.values()]


class Outcome(NamedTuple):
    """What a call gives: its result, and its arguments, as it may write into their dicts."""

    result: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class CachedCall:
    """Computes any of a call's results a part at a time, with no graph, and again for backward.

    Attributes:
        rows: The number of rows that the call was given.
        gradients: Those that backward has brought so far.
        forwards: How many times it has gone through all the parts for values.
    """

    def __init__(
        self, module: nn.Module, forward: Callable[..., Any], inputs: RowBatch, context: PassContext
    ) -> None:
        self.rows = inputs.count
        self.gradients: dict[Node, Tensor] = {}
        self.forwards = 0
        self._forward = forward
        self._inputs = inputs
        self._context = context
        self._start = Start(module, context)
        self._parts: list[range] = []
        self._outputs = 0
        self._steps: dict[Node, _Step] = {}

    def first_part(self, size: int) -> tuple[Outcome, list[Tensor | None]]:
        """Run the first `size` rows, which leaves the model's state as the whole call would.

        Returns:
            Their outcome, and for each of its tensors the whole input that it is part of, if any.
        """
        starts = range(0, self.rows, size)
        self._parts = [range(start, min(self.rows, start + size)) for start in starts]
        with torch.no_grad(), self._inside(self._parts[0]):
            inputs = map_tensors(self._rows_of(self._parts[0]), torch.clone)
            wholes = dict(zip(map(id, tensors_in(inputs)), self._wholes(), strict=True))
            kept_alive = tensors_in(inputs)  # so that no output gets one of their ids
            outcome = self._outcome(inputs)
        del kept_alive
        outputs = tensors_in(outcome)
        self._outputs = len(outputs)
        return outcome, [wholes.get(id(output)) for output in outputs]

    def whole_shape(self, first: Tensor) -> tuple[int, ...]:
        """Return the shape of a result for all the rows, given its first part."""
        size = len(self._parts[0])
        if not first.dim() or len(first) % size or not len(first):
            raise WholeCalls("one of its outputs has no rows")
        return len(first) // size * self.rows, *first.shape[1:]

    def add_step(
        self, call: RowWise, nodes: dict[int, Node], firsts: dict[Node, Tensor]
    ) -> tuple[Node, Tensor]:
        """Record a step on `nodes`, keyed by their tensors' ids. Return it and its first part."""

        def operand(value: Any) -> Any:
            if id(value) in nodes:
                return _Result(nodes[id(value)])
            return _Rows(value) if id(value) in call.with_rows else value

        args = list(map(operand, call.args))
        kwargs = {name: operand(value) for name, value in call.kwargs.items()}
        autocast = Autocast.now(self._context.device)
        step = _Step(call.func, args, kwargs, torch.is_grad_enabled(), autocast)
        with torch.no_grad(), blaming(WholeCalls, "a step of the loss on some of the rows"):
            first = self._take(step, firsts, self._parts[0])
        node = self._outputs + len(self._steps)
        self._steps[node] = step
        return node, first

    def sources(self) -> list[Tensor]:
        """Return the inputs that want a gradient."""
        return list(dict.fromkeys(each for each in self._wholes() if each.requires_grad))

    def needs_again(self) -> Iterator[Tensor]:
        """Yield the tensors from outside, other than weights, that must stay as they are."""
        operands = (operand for step in self._steps.values() for operand in step.operands())
        for each in (*self._wholes(), *tensors_in(list(operands))):
            if not isinstance(each, nn.Parameter):
                yield each

    @torch.no_grad()
    def values(self, firsts: dict[Node, Tensor]) -> dict[Node, Tensor]:
        """Return some results for all the rows, given their first parts."""
        self.forwards += 1
        wholes = {node: first.new_zeros(self.whole_shape(first)) for node, first in firsts.items()}
        self._put(wholes, firsts, self._parts[0])
        later_parts = self._parts[1:2] if self._context.measures else self._parts[1:]
        with self._start.later():
            for part in later_parts:
                with self._inside(part):
                    inputs = map_tensors(self._rows_of(part), torch.clone)
                    self._put(wholes, self._results(inputs, wholes, part), part)
        return wholes

    def backward(self) -> list[Tensor | None]:
        """Take the gradients back through each part. Return those of the `sources`."""
        totals: dict[Tensor, Tensor] = {}
        parts = self._parts[:1] if self._context.measures else self._parts
        with self._start.later(), torch.enable_grad():
            for part in parts if self.gradients else ():
                with self._inside(part):
                    self._backward(part, totals)
        self.gradients.clear()
        return [totals.get(source) for source in self.sources()]

    def _backward(self, part: range, totals: dict[Tensor, Tensor]) -> None:
        leaves = map_tensors(self._rows_of(part), _leaf)
        results = self._results(map_tensors(leaves, torch.clone), self.gradients, part)
        grads = [self._own(self.gradients[node], part) for node in results]
        backward(list(results.values()), grads)
        for whole, leaf in zip(self._wholes(), tensors_in(leaves), strict=True):
            if leaf.grad is None:
                continue
            if whole not in totals:
                totals[whole] = torch.zeros_like(whole)
            is_shared = leaf.shape == whole.shape
            (totals[whole] if is_shared else self._own(totals[whole], part)).add_(leaf.grad)

    def _results(self, inputs: Any, wanted: Iterable[Node], part: range) -> dict[Node, Tensor]:
        outputs = tensors_in(self._outcome(inputs))
        if len(outputs) != self._outputs:
            raise WholeCalls("its outputs differ from part to part")
        needed = self._needed_for(wanted)
        known = {node: output for node, output in enumerate(outputs) if node in needed}
        del outputs
        for node in sorted(needed - known.keys()):
            known[node] = self._take(self._steps[node], known, part)
        return {node: known[node] for node in wanted}

    def _needed_for(self, wanted: Iterable[Node]) -> set[Node]:
        needed = set(wanted)
        for node, step in reversed(self._steps.items()):
            if node in needed:
                needed |= {each.node for each in step.operands() if isinstance(each, _Result)}
        return needed

    def _take(self, step: _Step, known: dict[Node, Tensor], part: range) -> Tensor:
        def value(operand: Any) -> Any:
            if isinstance(operand, _Result):
                return known[operand.node]
            return self._own(operand.whole, part) if isinstance(operand, _Rows) else operand

        kwargs = {name: value(operand) for name, operand in step.kwargs.items()}
        has_grad = step.has_grad and torch.is_grad_enabled()
        with torch.set_grad_enabled(has_grad), step.autocast.again():
            result: Tensor = step.func(*map(value, step.args), **kwargs)
        return result

    def _put(self, wholes: dict[Node, Tensor], found: dict[Node, Tensor], part: range) -> None:
        for node, values in found.items():
            place = self._own(wholes[node], part)
            if place.shape != values.shape:
                raise WholeCalls("the shapes of its outputs depend on which rows it is given")
            place.copy_(values)

    def _own(self, whole: Tensor, part: range) -> Tensor:
        each = len(whole) // self.rows
        return whole[each * part.start : each * part.stop]

    def _outcome(self, inputs: Sequence[Any]) -> Outcome:
        args, kwargs = inputs
        return Outcome(self._forward(*args, **kwargs), args, kwargs)

    def _rows_of(self, part: range) -> Any:
        return self._inputs.rows(slice(part.start, part.stop))

    def _wholes(self) -> list[Tensor]:
        return tensors_in(self._inputs.batch)

    @contextmanager
    def _inside(self, part: range) -> Iterator[None]:
        with (
            self._start.piece(),
            self._context.keyed.within(Window(part, self.rows)),
            blaming(WholeCalls, f"a call on {len(part)} of its rows"),
        ):
            yield


def _leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)
