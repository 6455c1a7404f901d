"""One step of a scan as its own autograd graph, which can be rerun and backpropagated alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from scrimp.errors import InputError
from scrimp.recompute._capture import Captures
from scrimp.recompute._nesting import Nesting, flatten, unflatten
from scrimp.recompute._seeded import gradients

Grads = list[Tensor | None]


@dataclass
class Graph:
    """The inputs and outputs of one step, which keep its saved activations alive."""

    inputs: list[Tensor]  # the carry, then x, then the context
    carry: list[Tensor]
    y: list[Tensor]


class _Form(NamedTuple):
    """What must be the same in every step's y. Its number of rows may change."""

    nesting: Nesting | None
    row_shapes: list[tuple[int, ...]]


class Step:
    """Calls the user's step function on flat lists of tensors, and checks what it returns."""

    def __init__(
        self,
        fn: Callable[..., Any],
        nestings: Sequence[Nesting | None],
        device: torch.device,
        *,
        is_differentiable: bool,
    ) -> None:
        self._fn = fn
        self._carry_nesting, self._x_nesting, self._context_nesting = nestings
        self._differentiable = is_differentiable
        self._device_type = device.type
        self._autocast = torch.is_autocast_enabled(device.type)
        self._autocast_dtype = torch.get_autocast_dtype(device.type)
        self._y_form: _Form | None = None  # as the first step gave it
        self.captures = Captures()

    @property
    def y_nesting(self) -> Nesting | None:
        if self._y_form is None:
            return None
        return self._y_form.nesting

    def run(self, carry: list[Tensor], x: list[Tensor], context: list[Tensor]) -> Graph:
        """Run one step on detached inputs.

        A differentiable scan records a graph even for steps that it will recompute, because some
        kernels round differently when no graph is recorded.
        """
        if not self._differentiable:
            return self._call(carry, x, context)
        # A carry may depend on earlier steps, so it needs a gradient whenever it can have one.
        carry = [t.detach().requires_grad_(t.is_floating_point() or t.is_complex()) for t in carry]
        x = [t.detach().requires_grad_(t.requires_grad) for t in x]
        context = [t.detach().requires_grad_(t.requires_grad) for t in context]
        self.captures.begin_step([*carry, *x, *context])
        # Autocast's cache would keep a copy of every step's inputs.
        autocast = torch.autocast(
            self._device_type, self._autocast_dtype, self._autocast, cache_enabled=False
        )
        with torch.enable_grad(), autocast:
            with self.captures.effects.watching_buffers(), self.captures:
                graph = self._call(carry, x, context)
            # The step may have returned a captured tensor as it is.
            new_carry = self.captures.inside(graph.carry)
            y = self.captures.inside(graph.y)
        return Graph(graph.inputs, new_carry, y)

    def reverse(self, graph: Graph, carry_grads: Grads, y_grads: Grads) -> tuple[Grads, Grads]:
        """Return the gradients of the step's inputs and of captured tensors. Free its graph."""
        captures = self.captures
        wanted = [*graph.inputs, *captures.stand_ins, *captures.originals]
        grads = gradients([*graph.carry, *graph.y], [*carry_grads, *y_grads], wanted)
        first_stand_in = len(graph.inputs)
        first_original = first_stand_in + len(captures.stand_ins)
        captured = grads[first_stand_in:first_original]
        # An original has a gradient of its own only if it has bypassed its stand-in.
        for place, direct in enumerate(grads[first_original:]):
            if direct is not None:
                captures.refuse_double_counting(captures.originals[place])
                indirect = captured[place]
                captured[place] = direct if indirect is None else direct + indirect
        return grads[:first_stand_in], captured

    def _call(self, carry: list[Tensor], x: list[Tensor], context: list[Tensor]) -> Graph:
        arguments = [unflatten(carry, self._carry_nesting), unflatten(x, self._x_nesting)]
        if self._context_nesting is not None:
            arguments.append(unflatten(context, self._context_nesting))
        result = self._fn(*arguments)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise InputError("The step function must return a pair: (carry, y) or (carry, None).")
        new_carry, nesting = flatten(result[0], "The carry")
        if nesting != self._carry_nesting or _shapes(new_carry) != _shapes(carry):
            raise InputError(
                f"The step function changed the shape or nesting of its carry, from "
                f"{_shapes(carry)} to {_shapes(new_carry)}. Return it in the form it came in."
            )
        y, y_nesting = flatten(result[1], "y")
        return Graph([*carry, *x, *context], new_carry, self._same_form(y, y_nesting))

    def _same_form(self, y: list[Tensor], nesting: Nesting | None) -> list[Tensor]:
        """Return `y` after checking that its nesting and row shapes match the first step's."""
        form = _Form(nesting, [tuple(tensor.shape[1:]) for tensor in y])
        if self._y_form is None:
            self._y_form = form
        if form != self._y_form:
            raise InputError(
                f"The step function changed the shape or nesting of y, from rows of "
                f"{self._y_form.row_shapes} to rows of {form.row_shapes}. "
                "Return the same form at every step."
            )
        return y


def _shapes(tensors: Sequence[Tensor]) -> list[tuple[int, ...]]:
    return [tuple(tensor.shape) for tensor in tensors]
