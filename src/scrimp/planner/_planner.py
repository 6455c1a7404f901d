"""Dividing a memory budget between the parts of a run.

A plan depends on the settings and not on the lengths in the data. It is made for the longest
sentence that the settings allow, so every batch can be split to fit.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from scrimp.data._batches import BatchSize
from scrimp.memory._profiles import PROFILES, DeviceProfile
from scrimp.memory._sizes import MIB, round_up
from scrimp.ops._geometry import Tiling
from scrimp.planner._footprint import Footprint, Shape
from scrimp.planner._plan import FEWEST_LOSS_ROWS, Plan
from scrimp.planner._state import State

# From least memory to fastest. Each tile size costs one kernel for every shape of weight.
_TRAINING_TILINGS = (
    Tiling((64,)),
    Tiling((256, 64)),
    Tiling((512, 128, 64)),
    Tiling((512, 256, 128, 64)),
    Tiling((1024, 512, 256, 128, 64)),
)
_SEARCH_TILINGS = (Tiling((16,)), Tiling((64, 16)), Tiling((256, 64, 16)))
_KERNEL_SHARE = 0.3  # the share of the memory above the minimum that extra kernels may take
_TYPICAL_LENGTH = 16  # only used to cap the workspace when the budget is more than enough


@dataclass(frozen=True)
class Machine:
    """Measurements of the process and its device."""

    runtime_bytes: int  # held before any model exists, with every kind of kernel already run
    kernel_bytes: int  # cached for each matmul shape; 0 if nothing is cached
    threads: int
    is_host: bool
    measured_bytes: int = 0  # the runtime before it was rounded up
    exit_bytes: int = 0  # added to the runtime as the process ends

    @property
    def profile(self) -> DeviceProfile:
        return PROFILES["cpu" if self.is_host else "cuda"]


@dataclass(frozen=True)
class Limits:
    """The most tokens in a sentence that reaches the model unsplit, end token included."""

    trained: int
    trained_source: int  # larger than `trained` if sources come from back-translation
    scored: int  # a longer validation pair is scored in parts
    searched: int  # a longer line is translated in parts
    generated: int

    @staticmethod
    def for_max_len(max_len: int, *, back_translates: bool = False) -> "Limits":
        searched = max(max_len, 256) + 1
        source = longest_back_translation(max_len) if back_translates else max_len
        return Limits(max_len + 1, source + 1, max(max_len, 1024) + 1, searched, 2 * searched + 10)

    @property
    def positions(self) -> int:
        """The number of positions that the model must be able to encode."""
        return max(self.scored, self.generated)

    @property
    def worst_search(self) -> Shape:
        """The shape of the single sentence that needs the most memory in a search."""
        return Shape(1, self.searched, self.generated, self.searched, self.generated)


def longest_back_translation(tokens: int) -> int:
    """Return the length limit for the back-translation of a sentence of `tokens` tokens."""
    return 3 * tokens // 2 + 10


def plan_training(
    model: Footprint,
    machine: Machine,
    budget: int,
    limits: Limits,
    batch: BatchSize,
    state: State,
    *,
    can_offload: bool = False,
    text_bytes: int = 0,
    earlier_peak: int = 0,
) -> Plan:
    """Plan the memory of training, offloading optimizer state only if it must and can.

    `earlier_peak` is the peak of a phase that ends before training, so the two do not add up.
    """

    def worst_sentence(tiling: Tiling) -> int:
        trained = Shape(1, *(limits.trained_source, limits.trained) * 2)
        scored = Shape.uniform(1, limits.scored)
        return max(
            model.training_bytes(trained, tiling, model.blocks, FEWEST_LOSS_ROWS),
            model.scoring_bytes(scored, tiling, FEWEST_LOSS_ROWS),
            model.search_bytes(limits.worst_search, tiling, beam=1),
        )

    def whole_batch(tiling: Tiling) -> int:
        # A quarter more than the targets, as sources may be longer. Larger batches are split.
        tokens = batch.count * 5 // 4 if batch.unit == "tokens" else batch.count * limits.trained
        tokens = -(-tokens // state.ranks)
        sentences = -(-min(tokens, machine.profile.micro_batch_tokens) // _TYPICAL_LENGTH)
        shape = Shape.uniform(sentences, _TYPICAL_LENGTH)
        return model.training_bytes(shape, tiling, 0, machine.profile.loss_rows)

    # Each matmul in the forward pass has two more in the backward pass.
    phase = _Phase(_TRAINING_TILINGS, 3, worst_sentence, whole_batch, earlier_peak)

    def planned(*, offloaded: bool) -> Plan:
        held = state.parts(model, is_host=machine.is_host, offloaded=offloaded)
        parts = _common_parts(model, machine, text_bytes) | held
        return replace(_divide_budget(model, machine, budget, parts, phase), offloads=offloaded)

    roomy = planned(offloaded=False)
    lean = min(roomy, planned(offloaded=can_offload), key=lambda plan: plan.minimum_bytes)
    chosen = roomy if roomy.fits else lean
    return replace(chosen, minimum_bytes=lean.minimum_bytes, in_memory_bytes=roomy.minimum_bytes)


def plan_search(
    model: Footprint,
    machine: Machine,
    budget: int,
    limits: Limits,
    beam: int,
    text_bytes: int = 0,
    rows: int | None = None,
) -> Plan:
    """Plan the memory of beam search, of at most `rows` hypotheses at once or the device's own."""

    def worst_sentence(tiling: Tiling) -> int:
        return model.search_bytes(limits.worst_search, tiling, beam)

    def whole_batch(tiling: Tiling) -> int:
        sentences = -(-(rows or machine.profile.search_rows) // beam)
        shape = Shape.uniform(sentences, _TYPICAL_LENGTH)
        return model.search_bytes(shape._replace(longest_target=3 * _TYPICAL_LENGTH), tiling, beam)

    phase = _Phase(_SEARCH_TILINGS, 1, worst_sentence, whole_batch, 0)
    return _divide_budget(model, machine, budget, _common_parts(model, machine, text_bytes), phase)


@dataclass(frozen=True)
class _Phase:
    """The kernels and the range of workspace sizes that training or search can use."""

    tilings: Sequence[Tiling]
    matmuls: int  # the total for each matmul in the forward pass
    least_workspace: Callable[[Tiling], int]
    most_workspace: Callable[[Tiling], int]
    earlier_peak: int


def _common_parts(model: Footprint, machine: Machine, text_bytes: int) -> dict[str, int]:
    """Return the bytes of the parts that both training and search hold."""
    parts = {"runtime": machine.runtime_bytes, "weights": model.weight_bytes()}
    if not machine.is_host:
        # Chunks of layer norm, and the caching allocator's rounding of them and of each buffer.
        return parts | {"temporaries": 160 * MIB}
    return parts | {
        # SentencePiece's lookup tables, and one block of lines with their tokens and n-grams.
        "text": text_bytes + 256 * model.vocab_size + 2 * MIB,
        # Chunks of layer norm and gaps in the heap; each thread's stack and packing buffers.
        "temporaries": 6 * MIB + machine.threads * (2 * MIB + 16 * model.vocab_size),
    }


def _divide_budget(
    model: Footprint, machine: Machine, budget: int, parts: dict[str, int], phase: _Phase
) -> Plan:
    """Divide what `parts` leave of the budget between kernels and the workspace."""
    tilings = phase.tilings if machine.kernel_bytes else (Tiling(),)

    def kernels(tiling: Tiling) -> int:
        if machine.is_host and not machine.kernel_bytes:
            # MKL compiles nothing, but keeps the buffers into which it packs operands.
            block = 4 * model.largest_block
            return 2 * block + machine.threads * min(block, 2 * MIB)
        return phase.matmuls * model.kernels(tiling) * machine.kernel_bytes

    leanest = tilings[0]
    # Every tiling has the same smallest tile, so they all pad alike and need the same workspace.
    least, most = phase.least_workspace(leanest), phase.most_workspace(leanest)
    floor = sum(parts.values()) + kernels(leanest) + least
    spare = max(0, budget - floor)
    allowed = max(_KERNEL_SHARE * spare, spare - max(0, most - least))
    tiling = [t for t in tilings if kernels(t) - kernels(leanest) <= allowed][-1]
    spare -= kernels(tiling) - kernels(leanest)
    other_peak = max(phase.earlier_peak, machine.runtime_bytes + machine.exit_bytes)
    return Plan(
        footprint=model,
        profile=machine.profile,
        tiling=tiling,
        budget_bytes=budget,
        minimum_bytes=round_up(max(floor, other_peak), MIB),
        fixed_parts=parts | {"kernels": kernels(tiling)},
        workspace_bytes=max(least, min(least + spare, most)),
        smallest_workspace=least,
        earlier_peak=other_peak,
        measured_runtime=machine.measured_bytes,
    )
