"""Planning how a recurrent layer spends its memory budget. No tensors are involved."""

from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from scrimp.memory._profiles import PROFILES, RnnLibrary
from scrimp.memory._sizes import ALIGNMENT
from scrimp.ops._geometry import DROPOUT_POOL, saved_per_row
from scrimp.recompute._schedule import fewest_states

_FEWEST_FUSED_ROWS = 256  # below this, a fused kernel's set-up per segment outweighs its gain


@dataclass(frozen=True, kw_only=True)
class RnnShape:
    """The sizes of a recurrent layer and of its input, which determine its memory use."""

    kind: str
    steps: int
    batch: int
    rows: int
    input_size: int
    hidden_size: int
    proj_size: int
    layers: int
    directions: int
    parameters: int
    itemsize: int
    dropout: bool


class RnnPlan(NamedTuple):
    """How to run a recurrent layer within a budget."""

    both_ways: bool  # run all layers together with `BothWays`, not one direction at a time
    segment_steps: int
    slots: int  # how many states each one-way pass may store
    scratch_bytes: int
    fused: tuple[bool, bool]  # whether torch's kernel runs (without, with) saved activations


def least_rnn_bytes(shape: RnnShape) -> int:
    """Return the smallest budget for which a plan exists."""
    costs = (_Cost(shape, both_ways, None) for both_ways in _ways(shape))
    return min(cost.least(steps) for cost in costs for steps in cost.lengths(1))


def plan_rnn(shape: RnnShape, budget: int, device: str) -> RnnPlan:
    """Return the fastest plan within `budget`, which must be at least `least_rnn_bytes`."""
    best_steps = min(shape.steps, max(1, PROFILES[device].rnn_rows // shape.batch))
    for both_ways, fused in product(_ways(shape), (True, False)):
        if fused and not _has_fused_kernel(shape, device):
            continue
        library = PROFILES[device].rnn_library
        cost = _Cost(shape, both_ways, library if fused else None)
        options = [steps for steps in cost.lengths(best_steps) if cost.least(steps) <= budget]
        if fused:  # use the fused kernel only if it recomputes no segment more than once
            long = (steps for steps in options if steps * shape.batch >= _FEWEST_FUSED_ROWS)
            options = [steps for steps in long if cost.repeats(steps, budget) == 1]
        if options:
            steps = min(options, key=lambda steps: cost.work(steps, budget, best_steps))
            slots, scratch = cost.slots(steps, budget), cost.scratch(steps)
            kernels = fused, fused and library.runs_backward
            return RnnPlan(both_ways, steps, slots, scratch, kernels)
    raise AssertionError("a budget that holds the minimum has a plan")


def _has_fused_kernel(shape: RnnShape, device: str) -> bool:
    """Return whether torch has a fused kernel for this layer and input.

    On a CPU it has one only for the fp32 LSTM with no projection, on sequences of equal length.
    """
    plain = (shape.kind, shape.itemsize, shape.proj_size) == ("lstm", 4, 0)
    return device == "cuda" or (plain and shape.rows == shape.steps * shape.batch)


def _ways(shape: RnnShape) -> tuple[bool, ...]:
    """Return the values of `both_ways` that apply to this layer."""
    return (False, True) if shape.directions == 2 and shape.layers > 1 else (False,)


class _Cost:
    """The memory and time that one way of running a layer takes, by segment length `steps`."""

    def __init__(self, shape: RnnShape, both_ways: bool, library: RnnLibrary | None) -> None:
        self._shape, self._both_ways = shape, both_ways
        size, cells = shape.proj_size or shape.hidden_size, shape.layers * shape.directions
        between = shape.directions * size
        carried = size + (shape.hidden_size if shape.kind == "lstm" else 0)
        self._state = shape.itemsize * cells * shape.batch * carried  # bytes, for all the cells

        # For each row of a segment: each layer's input, output, saved activations and gradients.
        saved = saved_per_row(shape.kind, shape.hidden_size, shape.proj_size)
        if library and library.runs_backward:
            saved = 0
        if shape.directions == 1 or both_ways:
            together, flow = cells, shape.input_size + shape.layers * between
        else:
            together, flow = 1, max(shape.input_size, between if shape.layers > 1 else 0) + size
        transient = shape.itemsize * shape.hidden_size
        if shape.dropout:
            transient = max(transient, (4 + shape.itemsize) * between)
        self._row = shape.itemsize * (2 * flow + together * saved) + transient
        self._row_outside = 40 * shape.dropout

        # Eight states: the initial, final, current and zero states, and their gradients.
        self._fixed = 8 * self._state + 16 * shape.itemsize * shape.hidden_size
        self._fixed += shape.dropout * 4 * (DROPOUT_POOL + between)
        if library:
            widest = max(shape.input_size, shape.hidden_size, between if shape.layers > 1 else 0)
            alive = together if library.runs_backward else 1
            self._row_outside += alive * library.hidden_sizes * shape.itemsize * widest
            weights = min(shape.parameters, alive * 4 * shape.hidden_size * (widest + size + 2))
            self._fixed += library.weight_copies * shape.itemsize * weights + library.fixed_bytes
        if together == 1 and shape.layers > 1:  # the outputs between layers, and two gradients
            whole = shape.layers - 1 + min(2, shape.layers - 1)
            self._fixed += whole * shape.itemsize * shape.rows * between

    def lengths(self, best_steps: int) -> list[int]:
        """Return the segment lengths that are worth trying.

        A length above `best_steps` is slower, and helps only because fewer states are stored.
        """
        most = self._shape.steps if self._both_ways else best_steps
        lengths = (factor << n for n in range(most.bit_length()) for factor in (1, 3))
        return sorted({best_steps, *(steps for steps in lengths if steps <= most)})

    def scratch(self, steps: int) -> int:
        """Return the bytes of arena that one segment needs."""
        shape = self._shape
        return steps * shape.batch * self._row + ALIGNMENT * (8 + 16 * shape.layers)

    def least(self, steps: int) -> int:
        """Return the smallest budget for segments of this length.

        A one-way pass stores at least log₂(segments) states. With fewer, its time would grow far
        faster than the sequence length.
        """
        segments = self._segments(steps)
        states = 2 * segments if self._both_ways else fewest_states(segments)
        return self._without_states(steps) + states * self._state

    def slots(self, steps: int, budget: int) -> int:
        """Return how many states can be stored within `budget`."""
        return min(self._segments(steps), (budget - self._without_states(steps)) // self._state)

    def repeats(self, steps: int, budget: int) -> int:
        """Return the most times that any segment is recomputed."""
        segments, slots = self._segments(steps), self.slots(steps, budget)
        repeats, reach = 1, slots + 2
        while reach < segments and not self._both_ways:
            repeats += 1
            reach = reach * (slots + 1 + repeats) // repeats
        return repeats

    def work(self, steps: int, budget: int, best_steps: int) -> float:
        """Estimate the time in forward passes: at least four, and more far from `best_steps`."""
        slowness = 1 + best_steps / (8 * steps) + steps / (100 * best_steps)
        return (3 + self.repeats(steps, budget)) * slowness

    def _segments(self, steps: int) -> int:
        return -(-self._shape.steps // steps)

    def _without_states(self, steps: int) -> int:
        return self._fixed + self.scratch(steps) + steps * self._shape.batch * self._row_outside
