"""`scrimp.scan`: a differentiable loop that runs within a memory budget."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from scrimp.errors import InputError
from scrimp.memory._devices import get_device
from scrimp.memory._sizes import Size, budget_bytes, require_bytes
from scrimp.recompute._cost import measure
from scrimp.recompute._loop import Loop
from scrimp.recompute._nesting import flatten, unflatten
from scrimp.recompute._rows import Rows
from scrimp.recompute._schedule import Schedule, fewest_states
from scrimp.recompute._step import Step
from scrimp.utils._context import IS_TRACING

_Carry = TypeVar("_Carry")


def scan(
    fn: Callable[..., tuple[_Carry, Any]],
    carry: _Carry,
    xs: Any,
    memory: Size | None = None,
    lengths: Tensor | Sequence[int] | None = None,
    context: Any = None,
) -> tuple[_Carry, Any]:
    """Run `carry, y = fn(carry, x)` over the first dimension of `xs`, within a memory budget.

    The values and gradients equal those of a plain loop, including the gradients of tensors that
    `fn` closes over. One step is measured first, and the steps are then recomputed as little as
    `memory` allows. So `fn` is called more than once for a step, and must repeat its result.
    Tensors and buffers that it changes, such as BatchNorm's statistics, change once for each step.

    `carry`, `xs`, `context` and y may each be a tensor, or nested tuples, lists and dicts of them.

    Args:
        fn: The step function. It takes `(carry, x)`, or `(carry, x, context)` if there is a
            context, and returns `(carry, y)`. y may be None.
        carry: The initial state, of shape (batch, ...).
        xs: The inputs, of shape (time, batch, ...).
        memory: The most tensor memory to hold at once, forward and backward, beyond the inputs,
            the results and their gradients. Give bytes, or a size such as "64MiB" or "10%". None
            means 80% of the available memory.
        lengths: The number of steps for each row of the batch. After that many, the row leaves
            the batch: it keeps its last carry, and its later ys are zero. None runs every step.
        context: Tensors of shape (batch, ...) that every step reads. `fn` receives only the rows
            that are still running.

    Returns:
        The final carry, and the ys stacked as (time, batch, ...). The ys are None if y is None or
        `xs` has no time steps.

    Raises:
        InputError: If an argument has the wrong type or shape, `lengths` or `memory` is invalid,
            the device is unsupported, or `fn` does not return a pair or changes the shape or
            nesting of the carry or of y. Also if `fn` gives a custom `autograd.Function` a tensor
            that it closes over and that was computed from another such tensor. The backward pass
            raises it if a recomputed step gives a different result.
        BudgetTooSmall: If gradients are enabled and `memory` is too small for this loop.
    """
    carries, carry_nesting = flatten(carry, "carry")
    sequences, x_nesting = flatten(xs, "xs")
    contexts, context_nesting = flatten(context, "context")
    time = _time_steps(sequences)
    batch = 0  # without lengths, the tensors need not have rows
    if lengths is not None:
        batch = _batch_size(carries, sequences, contexts)
    device = get_device((carries or sequences)[0].device)
    budget = budget_bytes(memory, device.available_bytes)
    rows = Rows(lengths, batch, time, device.torch)
    if not time:
        return carry, None

    is_differentiable = torch.is_grad_enabled() and not IS_TRACING.get()
    nestings = (carry_nesting, x_nesting, context_nesting)
    step = Step(fn, nestings, device.torch, is_differentiable=is_differentiable)
    carries = [rows.sort(tensor) for tensor in carries]
    contexts = [rows.sort(tensor) for tensor in contexts]
    loop = Loop(step, rows, device, carries, sequences, contexts)
    if not rows.steps:
        ys = _zero_ys(loop, time)
        return carry, unflatten(ys, step.y_nesting)
    if is_differentiable:
        final, ys = _run_with_gradients(loop, budget)
    else:
        final, ys = loop.forward(None)
    return unflatten(map(rows.unsort, final), carry_nesting), unflatten(ys, step.y_nesting)


def _zero_ys(loop: Loop, time: int) -> list[Tensor]:
    """Return the ys when every length is 0. One step runs, only to show their shapes."""
    before = loop.effects.values()
    with torch.no_grad():
        ys = loop.step.run(loop.carry, [x[0] for x in loop.xs], loop.context).y
    loop.effects.restore(before)
    return [y.new_zeros(time, *y.shape) for y in ys]


def _run_with_gradients(loop: Loop, budget: int) -> tuple[list[Tensor], list[Tensor]]:
    """Return the final carry and the ys, whose backward pass will keep to the budget."""
    schedule = _schedule(loop, budget)
    with torch.no_grad():
        final, ys = loop.forward(schedule)
    inputs = [*loop.carry, *loop.xs, *loop.context, *loop.step.captures.originals]
    outputs = list(_Attach.apply(loop, schedule, [*final, *ys], *inputs))  # type: ignore[no-untyped-call]
    return outputs[: len(final)], outputs[len(final) :]


def _schedule(loop: Loop, budget: int) -> Schedule:
    """Return the schedule that recomputes least within the budget, or raise `BudgetTooSmall`."""
    cost = measure(loop)
    steps = loop.rows.steps
    for_one_step = cost.fixed + cost.graph
    # With fewer than log₂(steps) stored states, time would grow far faster than length.
    least = for_one_step + fewest_states(steps) * cost.state
    require_bytes(budget, least, "This scan")
    return Schedule(steps, budget - for_one_step, cost.state, cost.graph)


def _time_steps(sequences: list[Tensor]) -> int:
    """Return the length that all the xs share, or raise `InputError`."""
    times = {x.shape[:1] for x in sequences}
    if len(times) != 1 or () in times:
        found = [tuple(x.shape) for x in sequences]
        raise InputError(f"xs must hold (time, batch, ...) tensors of one length, but got {found}.")
    return len(sequences[0])


def _batch_size(carries: list[Tensor], sequences: list[Tensor], contexts: list[Tensor]) -> int:
    """Return the batch size that all the tensors share, or raise `InputError`."""
    sizes = {tensor.shape[:1] for tensor in (*carries, *contexts)}
    sizes |= {x.shape[1:2] for x in sequences}
    if len(sizes) > 1 or () in sizes:
        raise InputError(
            "With lengths, carry and context must be (batch, ...) and xs (time, batch, ...), but "
            f"their batch sizes are {sorted(map(tuple, sizes))}."
        )
    return sizes.pop()[0]


class _Attach(torch.autograd.Function):
    """Attaches a loop that has already run to the autograd graph.

    It keeps the states and activations that the schedule stores.
    """

    @staticmethod
    def forward(
        ctx: Any, loop: Loop, schedule: Schedule, outputs: list[Tensor], *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.loop = loop
        ctx.schedule = schedule
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors  # raises if one was changed in place since
        count = len(ctx.loop.carry)
        carry_grads = grads[:count]
        y_grads = grads[count:]
        return None, None, None, *ctx.loop.backward(ctx.schedule, carry_grads, y_grads)
