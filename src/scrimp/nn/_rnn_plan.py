"""Planning how a recurrent layer spends its memory budget. No tensors are involved."""

from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from scrimp.memory._profiles import PROFILES, RnnLibrary
from scrimp.memory._sizes import ALIGNMENT
from scrimp.ops._geometry import DROPOUT_POOL, saved_per_row
from scrimp.recompute._schedule import fewest_states

_FEWEST_FUSED_ROWS = 256  # below this, a fused kernel's set-up per segment outweighs its gain
_STATE_COPIES = 8  # the initial, final, current and zero states, and their gradients
_SMALL_VECTORS = 16  # of the hidden size, an allowance for the likes of the gates' summed biases
_DROPOUT_KEY_BYTES = 40  # for each row: five int64, on the way from its place to its mask
_GATES = 4  # of an LSTM, which has the most
# Each tensor in the arena may waste up to one alignment.
_TENSORS_IN_A_LAYER = 16
_OTHER_TENSORS = 8
# A segment's time, in forward passes: one forward and two backward, before any recomputation.
_PLAIN_WORK = 3
# The time that is lost away from the best length. A segment that is this many times shorter, or
# longer, takes as long again. Short ones pay for each call, and long ones outgrow the cache.
_TOO_SHORT = 8
_TOO_LONG = 100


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

    @property
    def cells(self) -> int:
        return self.layers * self.directions

    @property
    def cell_output_size(self) -> int:
        return self.proj_size or self.hidden_size

    @property
    def output_size(self) -> int:
        """The width of a layer's output, which has its directions side by side."""
        return self.directions * self.cell_output_size

    @property
    def widest_input(self) -> int:
        if self.layers > 1:
            return max(self.input_size, self.output_size)
        return self.input_size

    @property
    def state_sizes(self) -> list[int]:
        """The width of a cell's h, and of its c if it has one."""
        if self.kind == "lstm":
            return [self.cell_output_size, self.hidden_size]
        return [self.cell_output_size]

    @property
    def is_plain_lstm(self) -> bool:
        return self.kind == "lstm" and not self.proj_size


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
    for both_ways, fused in product(_ways(shape), (True, False)):  # the fastest first
        if fused and not _has_fused_kernel(shape, device):
            continue
        plan = _plan_of_kind(shape, budget, device, both_ways=both_ways, fused=fused)
        if plan is not None:
            return plan
    raise AssertionError("a budget that holds the minimum has a plan")


def _plan_of_kind(
    shape: RnnShape, budget: int, device: str, *, both_ways: bool, fused: bool
) -> RnnPlan | None:
    """Choose the segments' length for one way of running the layer. Return None if none fits."""
    profile = PROFILES[device]
    best_steps = min(shape.steps, max(1, profile.rnn_rows // shape.batch))
    cost = _Cost(shape, both_ways, profile.rnn_library if fused else None)
    options = [steps for steps in cost.lengths(best_steps) if cost.least(steps) <= budget]
    if fused:  # use the fused kernel only if it recomputes no segment more than once
        long = (steps for steps in options if steps * shape.batch >= _FEWEST_FUSED_ROWS)
        options = [steps for steps in long if cost.repeats(steps, budget) == 1]
    if not options:
        return None
    steps = min(options, key=lambda steps: cost.work(steps, budget, best_steps))
    is_fused_backward = fused and profile.rnn_library.runs_backward
    return RnnPlan(
        both_ways=both_ways,
        segment_steps=steps,
        slots=cost.slots(steps, budget),
        scratch_bytes=cost.scratch(steps),
        fused=(fused, is_fused_backward),
    )


def _has_fused_kernel(shape: RnnShape, device: str) -> bool:
    """Return whether torch has a fused kernel for this layer and input.

    On a CPU it has one only for the fp32 LSTM with no projection, on sequences of equal length.
    """
    if device == "cuda":
        return True
    is_fp32 = shape.itemsize == 4
    has_equal_lengths = shape.rows == shape.steps * shape.batch
    return shape.is_plain_lstm and is_fp32 and has_equal_lengths


def _ways(shape: RnnShape) -> tuple[bool, ...]:
    """Return the values of `both_ways` that apply to this layer."""
    if shape.directions == 2 and shape.layers > 1:
        return False, True
    return (False,)


class _Cost:
    """The memory and time that one way of running a layer takes, by segment length `steps`."""

    def __init__(self, shape: RnnShape, both_ways: bool, library: RnnLibrary | None) -> None:
        self._shape = shape
        self._both_ways = both_ways
        self._is_by_cells = shape.directions == 2 and not both_ways  # each pass runs one cell
        self._together = 1 if self._is_by_cells else shape.cells

        # All of these are in bytes.
        self._state = shape.itemsize * shape.cells * shape.batch * sum(shape.state_sizes)
        self._row = self._arena_bytes_of_a_row(library)
        self._row_outside = 0  # the arena
        self._fixed = _STATE_COPIES * self._state
        self._fixed += _SMALL_VECTORS * shape.itemsize * shape.hidden_size
        if shape.dropout:
            self._row_outside += _DROPOUT_KEY_BYTES
            self._fixed += 4 * (DROPOUT_POOL + shape.output_size)  # the pool of masks, in fp32
        if library:
            self._add_library(library)
        if self._is_by_cells:
            self._add_outputs_between_layers()

    def _arena_bytes_of_a_row(self, library: RnnLibrary | None) -> int:
        """Count the inputs and outputs with their gradients, and the saved activations."""
        shape = self._shape
        if self._is_by_cells:
            flow = shape.widest_input + shape.cell_output_size
        else:
            flow = shape.input_size + shape.layers * shape.output_size
        saved = saved_per_row(shape.kind, shape.hidden_size, shape.proj_size)
        if library and library.runs_backward:  # it keeps them itself
            saved = 0
        transient = shape.itemsize * shape.hidden_size
        if shape.dropout:  # a mask, in fp32 and in the layer's type
            transient = max(transient, (4 + shape.itemsize) * shape.output_size)
        return shape.itemsize * (2 * flow + self._together * saved) + transient

    def _add_library(self, library: RnnLibrary) -> None:
        """Count what a fused kernel holds for each cell that it has alive."""
        shape = self._shape
        alive = self._together if library.runs_backward else 1
        widest = max(shape.widest_input, shape.hidden_size)
        self._row_outside += alive * library.hidden_sizes * shape.itemsize * widest
        # Each gate has a matrix for the input, one for h, and two biases.
        of_a_cell = _GATES * shape.hidden_size * (widest + shape.cell_output_size + 2)
        weights = min(shape.parameters, alive * of_a_cell)
        self._fixed += library.weight_copies * shape.itemsize * weights + library.fixed_bytes

    def _add_outputs_between_layers(self) -> None:
        """These have the whole sequence's length. Two have a gradient at any one time."""
        shape = self._shape
        outputs = shape.layers - 1
        gradients = min(2, outputs)
        self._fixed += (outputs + gradients) * shape.itemsize * shape.rows * shape.output_size

    def lengths(self, best_steps: int) -> list[int]:
        """Return the segment lengths that are worth trying.

        A length above `best_steps` is slower, and helps only because fewer states are stored.
        """
        most = self._shape.steps if self._both_ways else best_steps
        # 1, 2, 3, 4, 6, 8, 12 and so on.
        lengths = (factor << n for n in range(most.bit_length()) for factor in (1, 3))
        return sorted({best_steps, *(steps for steps in lengths if steps <= most)})

    def scratch(self, steps: int) -> int:
        """Return the bytes of arena that one segment needs."""
        shape = self._shape
        tensors = _OTHER_TENSORS + _TENSORS_IN_A_LAYER * shape.layers
        return steps * shape.batch * self._row + ALIGNMENT * tensors

    def least(self, steps: int) -> int:
        """Return the smallest budget for segments of this length.

        A one-way pass stores at least log₂(segments) states. With fewer, its time would grow far
        faster than the sequence length.
        """
        segments = self._segments(steps)
        # `BothWays` holds the states that enter every segment, and their gradients.
        states = 2 * segments if self._both_ways else fewest_states(segments)
        return self._without_states(steps) + states * self._state

    def slots(self, steps: int, budget: int) -> int:
        """Return how many states can be stored within `budget`."""
        room = budget - self._without_states(steps)
        return min(self._segments(steps), room // self._state)

    def repeats(self, steps: int, budget: int) -> int:
        """Return the most times that any segment is recomputed."""
        if self._both_ways:
            return 1
        segments = self._segments(steps)
        slots = self.slots(steps, budget)
        repeats = 1
        reach = slots + 2  # in segments: the binomial coefficient C(slots + 1 + repeats, repeats)
        while reach < segments:
            repeats += 1
            reach = reach * (slots + 1 + repeats) // repeats
        return repeats

    def work(self, steps: int, budget: int, best_steps: int) -> float:
        """Estimate the time in forward passes: at least four, and more far from `best_steps`."""
        slowness = 1 + best_steps / (_TOO_SHORT * steps) + steps / (_TOO_LONG * best_steps)
        return (_PLAIN_WORK + self.repeats(steps, budget)) * slowness

    def _segments(self, steps: int) -> int:
        return -(-self._shape.steps // steps)

    def _without_states(self, steps: int) -> int:
        return self._fixed + self.scratch(steps) + steps * self._shape.batch * self._row_outside
