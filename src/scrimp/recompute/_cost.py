"""Measuring what one step of a scan costs in memory."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from scrimp.memory._tracking import TensorTracker
from scrimp.recompute._loop import Loop

_NODE_BYTES = 768  # the size of one autograd node, which outweighs very small tensors
_SCALAR_BYTES = 64  # a few single numbers, such as the checksums
_ORDER_BYTES = 24  # for each row: three int64, to sort the rows and to put them back
# Without a dispatch mode, the tracker misses the tensors that torch's functions make inside, and
# those of the backward pass. Saved activations are then taken as so many times what it saw.
_UNSEEN_FACTOR = 4


class Cost(NamedTuple):
    """The measured memory costs of a loop, in bytes."""

    state: int  # for each stored state
    graph: int  # for each step whose activations are saved
    fixed: int  # needed under any schedule


class _FirstStep(NamedTuple):
    """What the first step was seen to take."""

    carry_bytes: int
    saved_bytes: int  # from its forward pass to its backward pass
    transient_bytes: int  # the most beyond those
    operations: int
    random_bytes: int  # of one copy of the random state
    draws: bool


def measure(loop: Loop) -> Cost:
    step = _try_first_step(loop)
    effects = loop.effects.nbytes()

    state = step.carry_bytes + effects
    if step.draws:
        state += step.random_bytes

    graph = max(step.saved_bytes, step.carry_bytes) + _NODE_BYTES * step.operations

    fixed = step.transient_bytes + _SCALAR_BYTES
    fixed += step.carry_bytes  # the one that enters the saved steps
    fixed += 3 * step.random_bytes  # the initial state, the latest, and the one to restore
    fixed += 2 * effects  # their initial values, and those to restore
    if loop.rows.ragged:  # the final carry and its gradient, while their rows are merged
        fixed += 2 * step.carry_bytes
    if loop.rows.reordered:
        sorted_copies = 2 * step.carry_bytes + _bytes(loop.context)  # the first and the final carry
        fixed += 2 * sorted_copies  # with their gradients
        fixed += _ORDER_BYTES * loop.xs[0].shape[1]
    return Cost(state, graph, fixed)


def _try_first_step(loop: Loop) -> _FirstStep:
    """Run the first step, which has the most rows, forward and backward.

    The random state is restored afterwards, and no gradient is accumulated. What else the step
    changes is restored when the loop starts.
    """
    device = loop.device
    tracker = TensorTracker()
    random = device.random_state()
    with loop.effects.watching_python(), tracker.watch():
        graph = loop.run_step(0, loop.carry)
    saved = tracker.live_bytes
    operations = loop.step.captures.operations
    draws = not all(map(torch.equal, random, device.random_state()))
    device.set_random_state(random)
    carry = [tensor.detach() for tensor in graph.carry]
    with tracker.watch():
        loop.step.reverse(graph, _zeros_like(carry), _zeros_like(graph.y))
    del graph

    # A view keeps its whole storage alive, and a carry returned unchanged allocates nothing.
    carry_bytes = max(tracker.live_bytes, _bytes(carry))
    transient = tracker.peak_bytes - saved
    if not tracker.sees_everything:
        saved *= _UNSEEN_FACTOR
        # Allow twice the activations, and twice the gradients of what every step reads.
        read_by_every_step = [*loop.step.captures.originals, *loop.context]
        transient = 2 * (saved + _bytes(read_by_every_step))
    return _FirstStep(carry_bytes, saved, transient, operations, _bytes(random), draws)


def _zeros_like(tensors: Sequence[Tensor]) -> list[Tensor | None]:
    return [torch.zeros_like(tensor) for tensor in tensors]


def _bytes(tensors: Sequence[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)
