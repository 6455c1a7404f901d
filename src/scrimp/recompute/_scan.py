"""`scrimp.scan`: a differentiable loop that runs within a memory budget."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from scrimp.errors import InputError
from scrimp.memory._devices import get_device
from scrimp.memory._sizes import Size, budget_bytes, require_bytes
from scrimp.memory._tracking import TensorTracker
from scrimp.recompute._loop import Loop
from scrimp.recompute._nesting import flatten, unflatten
from scrimp.recompute._rows import Rows
from scrimp.recompute._schedule import Schedule, fewest_states
from scrimp.recompute._step import Step
from scrimp.utils._context import IS_TRACING

_Carry = TypeVar("_Carry")
_NODE_BYTES = 768  # the size of one autograd node, which outweighs very small tensors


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
    flat = flatten(carry, "carry"), flatten(xs, "xs"), flatten(context, "context")
    carries, sequences, contexts = (leaves for leaves, _ in flat)
    nestings = [nesting for _, nesting in flat]
    times = {x.shape[:1] for x in sequences}
    if len(times) != 1 or () in times:
        found = [tuple(x.shape) for x in sequences]
        raise InputError(f"xs must hold (time, batch, ...) tensors of one length, but got {found}.")
    batch = _batch_size(carries, sequences, contexts) if lengths is not None else 0
    device = get_device((carries or sequences)[0].device)
    budget = budget_bytes(memory, device.available_bytes)
    rows = Rows(lengths, batch, len(sequences[0]), device.torch)
    if not len(sequences[0]):
        return carry, None
    is_differentiable = torch.is_grad_enabled() and not IS_TRACING.get()
    step = Step(fn, nestings, device.torch, is_differentiable=is_differentiable)
    carries, contexts = ([rows.sort(tensor) for tensor in part] for part in (carries, contexts))
    loop = Loop(step, rows, device, [carries, sequences, contexts])

    if not rows.steps:  # every length is 0, so run one step only to learn the shape of y
        before = loop.effects.values()
        with torch.no_grad():
            ys = step.run(carries, [x[0] for x in sequences], contexts).y
        loop.effects.restore(before)
        zeros = (y.new_zeros(len(sequences[0]), *y.shape) for y in ys)
        return carry, unflatten(zeros, step.y_nesting)
    if not is_differentiable:
        final, ys = loop.forward(None)
    else:
        cost = _measure(loop)
        # With fewer than log₂(steps) stored states, time would grow far faster than length.
        least = cost.fixed + cost.graph + fewest_states(rows.steps) * cost.state
        require_bytes(budget, least, "This scan")
        schedule = Schedule(rows.steps, budget - cost.fixed - cost.graph, cost.state, cost.graph)
        with torch.no_grad():
            final, ys = loop.forward(schedule)
        inputs = *carries, *sequences, *contexts, *step.captures.originals
        outputs = _Attach.apply(loop, schedule, [*final, *ys], *inputs)  # type: ignore[no-untyped-call]
        final, ys = outputs[: len(final)], outputs[len(final) :]
    return unflatten(map(rows.unsort, final), nestings[0]), unflatten(ys, step.y_nesting)


def _batch_size(carries: list[Tensor], sequences: list[Tensor], contexts: list[Tensor]) -> int:
    """Return the batch size that all the tensors share, or raise `InputError`."""
    sizes = {t.shape[:1] for t in (*carries, *contexts)} | {x.shape[1:2] for x in sequences}
    if len(sizes) > 1 or () in sizes:
        raise InputError(
            "With lengths, carry and context must be (batch, ...) and xs (time, batch, ...), but "
            f"their batch sizes are {sorted(map(tuple, sizes))}."
        )
    return sizes.pop()[0]


class _Cost(NamedTuple):
    """The measured memory costs of a loop, in bytes."""

    state: int  # for each stored state
    graph: int  # for each step whose activations are saved
    fixed: int  # needed under any schedule


def _measure(loop: Loop) -> _Cost:
    """Measure the first step, which has the most rows, forward and backward.

    The random state is restored afterwards, and no gradient is accumulated. What else the step
    changes is restored when the loop starts.
    """
    device, tracker = loop.device, TensorTracker()
    random = device.random_state()
    with loop.effects.watching_python(), tracker.watch():
        graph = loop.run_step(0, loop.carry)
    saved, operations = tracker.live_bytes, loop.step.captures.operations
    draws = not all(map(torch.equal, random, device.random_state()))
    device.set_random_state(random)
    carry = [tensor.detach() for tensor in graph.carry]
    with tracker.watch():
        loop.step.reverse(graph, [*map(torch.zeros_like, carry)], [*map(torch.zeros_like, graph.y)])
    del graph

    # A view keeps its whole storage alive, and a carry returned unchanged allocates nothing.
    state = max(tracker.live_bytes, _bytes(carry))
    transient = tracker.peak_bytes - saved
    if not tracker.sees_everything:
        saved *= 4
        transient = 2 * saved + 2 * _bytes([*loop.step.captures.originals, *loop.context])
    random_bytes = _bytes(random)
    # The carry that enters the saved steps, and three random states: initial, latest, to restore.
    fixed = transient + state + 3 * random_bytes + 64
    effects = loop.effects.nbytes()
    fixed += 2 * effects  # their initial values, and those to restore
    if loop.rows.ragged:  # the final carry and its gradient, while their rows are merged
        fixed += 2 * state
    if loop.rows.reordered:  # sorted copies and their gradients
        fixed += 2 * (2 * state + _bytes(loop.context)) + 24 * loop.xs[0].shape[1]
    stored = state + effects
    if draws:
        stored += random_bytes
    return _Cost(stored, max(saved, state) + _NODE_BYTES * operations, fixed)


def _bytes(tensors: Sequence[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


class _Attach(torch.autograd.Function):
    """Attaches a loop that has already run to the autograd graph.

    It keeps the states and activations that the schedule stores.
    """

    @staticmethod
    def forward(
        ctx: Any, loop: Loop, schedule: Schedule, outputs: list[Tensor], *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.loop, ctx.schedule = loop, schedule
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors  # raises if one was changed in place since
        count = len(ctx.loop.carry)
        return (None, None, None, *ctx.loop.backward(ctx.schedule, grads[:count], grads[count:]))
