"""Dividing a memory budget between the parts of a run.

A plan depends on the settings and not on the lengths in the data. It is made for the longest
sentence that the settings allow, so every batch can be split to fit.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from scrimp.data._batches import BatchSize
from scrimp.memory._ledger import Ledger
from scrimp.memory._profiles import PROFILES, DeviceProfile
from scrimp.memory._sizes import MIB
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
_TYPICAL_OUTPUT_LIMIT = 3 * _TYPICAL_LENGTH  # the same, for the steps of a search
_TRAINING_MATMULS = 3  # each matmul in the forward pass has two more in the backward pass
# However short the training sentences are, lines of so many tokens are handled in one piece.
_ALWAYS_SEARCHED = 256
_ALWAYS_SCORED = 1024

_TOKEN_BYTES = 256  # for each token of the vocabulary, in SentencePiece's lookup tables
_LINE_BLOCK_BYTES = 2 * MIB  # one block of lines, with their tokens and n-grams
_THREAD_BYTES = 2 * MIB  # a thread's stack and packing buffers
_THREAD_TOKEN_BYTES = 16  # and what those grow by for each token of the vocabulary
_LARGEST_PACKED_BYTES = 2 * MIB  # of an operand that MKL keeps for each thread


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
        searched = max(max_len, _ALWAYS_SEARCHED) + 1
        source = longest_back_translation(max_len) if back_translates else max_len
        return Limits(
            trained=max_len + 1,
            trained_source=source + 1,
            scored=max(max_len, _ALWAYS_SCORED) + 1,
            searched=searched,
            generated=2 * searched + 10,
        )

    @property
    def positions(self) -> int:
        """The number of positions that the model must be able to encode."""
        return max(self.scored, self.generated)

    @property
    def worst_search(self) -> Shape:
        """The shape of the single sentence that needs the most memory in a search."""
        return Shape.single(self.searched, self.generated)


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
        trained = Shape.single(limits.trained_source, limits.trained)
        scored = Shape.uniform(1, limits.scored)
        return max(
            model.training_bytes(trained, tiling, model.blocks, FEWEST_LOSS_ROWS),
            model.scoring_bytes(scored, tiling, FEWEST_LOSS_ROWS),
            model.search_bytes(limits.worst_search, tiling, beam=1),
        )

    def whole_batch(tiling: Tiling) -> int:
        tokens = -(-_most_tokens(batch, limits) // state.ranks)
        sentences = -(-min(tokens, machine.profile.micro_batch_tokens) // _TYPICAL_LENGTH)
        shape = Shape.uniform(sentences, _TYPICAL_LENGTH)
        return model.training_bytes(shape, tiling, 0, machine.profile.loss_rows)

    phase = _Phase(_TRAINING_TILINGS, _TRAINING_MATMULS, worst_sentence, whole_batch)

    def planned(*, offloaded: bool) -> Plan:
        parts = state.parts(model, machine.profile, offloaded=offloaded)
        ledger = _common_ledger(model, machine, budget, text_bytes, parts.pop("weights"))
        ledger = ledger.adding(parts).with_other_peaks(earlier_peak)
        return replace(_divide_budget(model, machine, ledger, phase), offloads=offloaded)

    roomy = planned(offloaded=False)
    lean = min(roomy, planned(offloaded=can_offload), key=lambda plan: plan.minimum_bytes)
    chosen = roomy if roomy.fits else lean
    return replace(chosen, leanest=lean.leanest, in_memory_bytes=roomy.minimum_bytes)


def plan_search(
    model: Footprint,
    machine: Machine,
    budget: int,
    limits: Limits,
    beam: int,
    text_bytes: int = 0,
) -> Plan:
    """Plan the memory of beam search."""

    def worst_sentence(tiling: Tiling) -> int:
        return model.search_bytes(limits.worst_search, tiling, beam)

    def whole_batch(tiling: Tiling) -> int:
        sentences = -(-machine.profile.search_rows // beam)
        shape = Shape.uniform(sentences, _TYPICAL_LENGTH)
        shape = shape._replace(longest_target=_TYPICAL_OUTPUT_LIMIT)
        return model.search_bytes(shape, tiling, beam)

    phase = _Phase(_SEARCH_TILINGS, 1, worst_sentence, whole_batch)
    ledger = _common_ledger(model, machine, budget, text_bytes, model.weight_bytes())
    return _divide_budget(model, machine, ledger, phase)


@dataclass(frozen=True)
class _Phase:
    """The kernels and the range of workspace sizes that training or search can use."""

    tilings: Sequence[Tiling]
    matmuls: int  # the total for each matmul in the forward pass
    least_workspace: Callable[[Tiling], int]
    most_workspace: Callable[[Tiling], int]


def _most_tokens(batch: BatchSize, limits: Limits) -> int:
    """Return the tokens of one side of a batch that the workspace should have room for."""
    if batch.unit == "tokens":
        # A quarter more than the targets, as sources may be longer. Larger batches are split.
        return batch.count * 5 // 4
    return batch.count * limits.trained


def _common_ledger(
    model: Footprint, machine: Machine, budget: int, text_bytes: int, weight_bytes: int
) -> Ledger:
    """Return a ledger of the parts that both training and search hold."""
    text = text_bytes + _TOKEN_BYTES * model.vocab_size + _LINE_BLOCK_BYTES
    threads = machine.threads * (_THREAD_BYTES + _THREAD_TOKEN_BYTES * model.vocab_size)
    ledger = Ledger(budget, machine.profile, unit=MIB)
    ledger = ledger.adding({"runtime": machine.runtime_bytes, "weights": weight_bytes})
    ledger = ledger.adding_on_host({"text": text, "temporaries": threads})
    ledger = ledger.adding({"temporaries": machine.profile.temporary_bytes})
    return ledger.with_other_peaks(machine.runtime_bytes + machine.exit_bytes)


def _divide_budget(model: Footprint, machine: Machine, ledger: Ledger, phase: _Phase) -> Plan:
    """Divide the room in `ledger` between kernels and the workspace."""
    tilings = phase.tilings if machine.kernel_bytes else (Tiling(),)

    def kernels(tiling: Tiling) -> int:
        if machine.is_host and not machine.kernel_bytes:
            # MKL compiles nothing, but keeps the buffers into which it packs operands.
            block = 4 * model.largest_block
            return 2 * block + machine.threads * min(block, _LARGEST_PACKED_BYTES)
        return phase.matmuls * model.kernels(tiling) * machine.kernel_bytes

    # Every tiling has the same smallest tile, so they all pad alike and need the same workspace.
    least = phase.least_workspace(tilings[0])
    most = phase.most_workspace(tilings[0])
    fewest_kernels = kernels(tilings[0])
    leanest = ledger.adding({"kernels": fewest_kernels, "workspace": least})

    spare = max(0, leanest.room)
    useless_to_workspace = spare - max(0, most - least)
    for_kernels = max(_KERNEL_SHARE * spare, useless_to_workspace)
    affordable = [tiling for tiling in tilings if kernels(tiling) - fewest_kernels <= for_kernels]
    fastest = affordable[-1]
    spare -= kernels(fastest) - fewest_kernels
    return Plan(
        footprint=model,
        tiling=fastest,
        fixed=ledger.adding({"kernels": kernels(fastest)}),
        workspace_bytes=max(least, min(least + spare, most)),
        leanest=leanest,
        measured_runtime=machine.measured_bytes,
    )
