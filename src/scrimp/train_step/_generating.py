"""A Hugging Face model's `generate`, on as many rows at a time as fit in a budget."""

import math
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from scrimp.errors import InputError, ScrimpError
from scrimp.memory._allocator import tune_allocator
from scrimp.memory._devices import is_out_of_memory
from scrimp.memory._ledger import Ledger
from scrimp.train_step._budget import GAPS
from scrimp.train_step._measuring import Meter
from scrimp.train_step._passes import Passes
from scrimp.train_step._pieces import WholeRows
from scrimp.train_step._plan import Constraints
from scrimp.train_step._planning import StepPlanner
from scrimp.train_step._replaying import described
from scrimp.train_step._rows import RowBatch
from scrimp.train_step.long_rows._inputs import Inputs
from scrimp.train_step.long_rows._prompts import LongPrompts
from scrimp.train_step.long_rows._transformers import Transformer
from scrimp.train_step.offloading._shelf import Shelf
from scrimp.train_step.probing._pressure import make_room
from scrimp.train_step.probing._probe import OutOfRoom, Probe
from scrimp.train_step.proving._positions import PositionProof

# These hold state, or are told about rows by their place in the batch.
_WHOLE_BATCH = [
    "logits_processor",
    "past_key_values",
    "prefix_allowed_tokens_fn",
    "stopping_criteria",
    "streamer",
]
# These bring a cache of their own, use the cache in other ways, or want every position's outputs.
_OWN_CACHE = [
    "assistant_model",
    "cache",
    "cache_implementation",
    "guidance_scale",
    "past_key_values",
    "prompt_lookup_num_tokens",
    "return_dict_in_generate",
]
_LIMITS = "max_new_tokens", "max_length"
_MEASURED_STEPS = 4  # the first takes the whole prompt, so growth shows only in later ones
_USUAL_STEPS = 20  # transformers' own limit, where none is set
_GROWTH = 2  # the cache is copied when it grows, and when beams are reordered


class _Measured(BaseException):
    """A signal to stop generating. Not an `Exception`, so that no model catches it."""


class _Steps(NamedTuple):
    """The bytes that the first steps for one row take."""

    peaks: list[int]
    alive: list[int]  # at the end of each


class _Way(NamedTuple):
    """The size of the chunks in which a prompt is read, or 0, and the bytes of a row then."""

    chunk: int
    row_bytes: int


class Generation:
    """One call of `generate`. Without a `proof`, a prompt is never read in chunks."""

    def __init__(
        self, passes: Passes, meter: Meter, proof: PositionProof | None, inputs: dict[str, Any]
    ) -> None:
        self._model: Any = passes.module
        if not hasattr(self._model, "generate"):
            raise InputError(
                f"{type(self._model).__name__} has no generate method. Use a Hugging Face model."
            )
        self._passes = passes
        self._meter = meter
        self._proof = proof
        if isinstance(inputs.get("inputs"), Tensor):  # another name for the model's main input
            main = getattr(self._model, "main_input_name", "inputs")
            if main not in inputs:
                inputs = {main if name == "inputs" else name: inputs[name] for name in inputs}
        tensors = {name: value for name, value in inputs.items() if _has_rows(name, value)}
        self._options = {name: value for name, value in inputs.items() if name not in tensors}
        self._batch = RowBatch(tensors) if tensors else None
        self._count = self._batch.count if self._batch else 1
        self._notes = []  # for a refusal
        self._least = self._count if self._batch and self._batch.unsplittable else 1
        if obstacle := _option_that_needs_all_rows(self._model, self._options):
            self._notes.append(f"The batch is not split, because of {obstacle}.")
            self._least = self._count

    def run(self, planner: StepPlanner, constraints: Constraints) -> Any:
        """Return what the model's own `generate` would."""
        # Memory is checked only between steps, so a step must give back what it frees.
        tune_allocator(torch.get_num_threads())
        self._passes.begin()
        chunk, row_bytes = self._way(planner)
        ledger = self._make_room(planner, constraints, row_bytes)
        size = min(self._count, ledger.room // row_bytes)
        outputs = []
        start = 0
        while start < self._count:
            if size < self._least:
                ledger = ledger.adding({"working": self._least * row_bytes})
                raise ledger.refusal("Generating", *self._notes, margin=ledger.profile.retry_margin)
            try:
                outputs.append(self._generated(self._rows(start, start + size), chunk))
                start += size
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                # A row took more than its estimate, and more than its share of the room.
                row_bytes = max(2 * row_bytes, 2 * ledger.room // size)
                size //= 2
        if len(outputs) == 1:
            return outputs[0]
        return _joined(outputs, _padding(self._model, self._options))

    def _way(self, planner: StepPlanner) -> _Way:
        """Return the way with the largest chunks that fit, or else the one that takes least."""
        tried = []
        try:
            for chunk in self._chunk_sizes():
                tried.append(_Way(chunk, self._row_bytes(chunk)))
                if self._least * tried[-1].row_bytes <= self._leanest_ledger(planner).room:
                    return tried[-1]
        except WholeRows as obstacle:
            self._notes.append(f"The prompt is read whole, because {obstacle}.")
        return min(tried, key=lambda way: way.row_bytes)

    def _chunk_sizes(self) -> Iterator[int]:
        """Yield 0 for the model's own way, and then ever smaller sizes."""
        yield 0
        leeway = self._proof.leeway(self._batch) if self._proof and self._batch else None
        if self._proof is None or leeway is None:
            return
        for name in _OWN_CACHE:
            # Gemma's checkpoints ask for a hybrid cache, and transformers ignores that.
            value = _setting(self._model, self._options, name)
            if value and value != "hybrid":
                raise WholeRows(f"of {name}")
        self._proof.check_numbers()
        self._meter.note_real_pass()
        least = leeway.smallest.positions
        for doublings in reversed(range((leeway.most_positions // least).bit_length())):
            yield least << doublings

    def _make_room(self, planner: StepPlanner, constraints: Constraints, row_bytes: int) -> Ledger:
        """Offload what the rows need gone, if that lets any fit. Return the account after that."""
        ledger = self._leanest_ledger(planner)
        needed = self._least * row_bytes
        if not self._passes.budget.offloader or needed > ledger.room:
            return ledger
        # The weights that come in fill the rest, and bringing them may grow the process.
        wanted = self._count * row_bytes
        while True:
            planner.make_room(wanted, constraints)
            ledger = self._ledger()
            if ledger.room >= needed or wanted >= ledger.budget:
                return ledger
            wanted += needed - ledger.room + ledger.profile.runtime_step

    def _leanest_ledger(self, planner: StepPlanner) -> Ledger:
        return self._ledger().adding({"runtime": -planner.movable_bytes()})

    def _ledger(self) -> Ledger:
        """Return the account of all that the process holds now, or has yet to load."""
        device = self._passes.device
        device.release_cached()  # or what measuring has freed would count as held
        held = device.held_bytes()
        if not self._meter.has_kernels:
            held += device.profile.first_use_bytes
        return self._passes.budget.ledger.with_reserve().adding({"runtime": held})

    def _generated(self, rows: Any, chunk: int) -> Any:
        """Generate for some rows. Raise `OutOfRoom` if the estimate of their memory is too low."""
        passes = self._passes
        device = passes.device
        ceiling = passes.budget.ceiling

        def check(_: Tensor, scores: Tensor) -> Tensor:
            make_room(device, device.profile.reserve_bytes, ceiling)
            if device.held_bytes() > ceiling:
                raise OutOfRoom
            return scores

        processors = list(self._options.get("logits_processor") or ())
        if device.is_host:  # a GPU's allocator keeps to the budget by itself
            device.release_cached()
            processors.append(check)
        options = self._options | {"logits_processor": processors}
        with (
            device.limited_to(passes.budget.nbytes),
            passes.reaching_weights(),
            self._in_chunks(rows, chunk, measures=False) as added,
        ):
            return self._model.generate(**passes.on_device(rows), **options | added)

    def _in_chunks(
        self, rows: Any, chunk: int, *, measures: bool
    ) -> AbstractContextManager[dict[str, Any]]:
        """Return a context that yields the options to add."""
        transformer = Transformer.inside(self._model) if chunk else None
        if transformer is None:
            return nullcontext({})
        where = self._passes.device.torch
        shelf = Shelf(where, self._passes.budget.offloader, measures=measures)
        total = Inputs(rows).length + self._most_steps()
        return LongPrompts(transformer, chunk, total, shelf, where, measures=measures).applied()

    def _row_bytes(self, chunk: int) -> int:
        """Measure a few steps for one row, and extend their growth to the longest output."""
        passes = self._passes
        room = 0 if chunk else passes.budget.room_for_tensors()
        work = partial(self._first_steps, chunk)
        steps = self._meter.probed(work, room, exact=True, streams=passes.streamer is not None)
        assert steps is not None
        peaks, alive = steps
        growth = 0
        if len(peaks) > 2:
            growth = max(0, peaks[-1] - peaks[-2], alive[-1] - alive[-2])
        last_peak = peaks[-1] + _GROWTH * growth * self._most_steps()
        return math.ceil(GAPS * max(1, *peaks, last_peak))

    def _first_steps(self, chunk: int, probe: Probe) -> _Steps:
        passes = self._passes
        left_out = *_WHOLE_BATCH, "stop_strings"
        options = {name: value for name, value in self._options.items() if name not in left_out}
        peaks: list[int] = []
        alive: list[int] = []
        end_ids = _end_ids(self._model, options)

        def note(_: Tensor, scores: Tensor) -> Tensor:
            peaks.append(probe.take_peak())
            alive.append(probe.live_bytes)
            if len(peaks) == _MEASURED_STEPS:
                raise _Measured
            if end_ids:  # so that it runs for long enough to show its growth
                scores[:, [end for end in end_ids if end < scores.shape[1]]] = -math.inf
            return scores

        row = self._rows(0, 1)
        as_if_offloaded: AbstractContextManager[None] = nullcontext()
        if passes.streamer:
            as_if_offloaded = passes.streamer.for_inference(measures=True)
        in_chunks = self._in_chunks(row, chunk, measures=True)
        try:
            with suppress(_Measured), probe.watch(), as_if_offloaded, in_chunks as added:
                options |= added | {"logits_processor": [note]}
                self._model.generate(**passes.on_device(row), **options)
                peaks.append(probe.take_peak())
                alive.append(alive[-1] if alive else 0)
        except Exception as error:
            if chunk:
                raise WholeRows(f"reading it in chunks fails ({described(error)})") from error
            if not probe.is_fake:
                raise
            raise ScrimpError(
                f"One row does not fit in the budget, and its size could not be found "
                f"({described(error)}). Try a larger budget."
            ) from error
        if not probe.is_fake:
            self._meter.note_real_pass()
        return _Steps(peaks, alive)

    def _most_steps(self) -> int:
        limits = (_setting(self._model, self._options, name) for name in _LIMITS)
        return int(next(filter(None, limits), _USUAL_STEPS))

    def _rows(self, start: int, stop: int) -> Any:
        if self._batch is None:
            return {}
        return self._batch.rows(slice(start, min(stop, self._count)))


def _has_rows(name: str, value: object) -> bool:
    if name.endswith("_token_id"):
        return False
    return isinstance(value, Tensor) or name == "encoder_outputs"


def _option_that_needs_all_rows(model: Any, options: dict[str, Any]) -> str | None:
    for name in _WHOLE_BATCH:
        if options.get(name):
            return name
    if _setting(model, options, "return_dict_in_generate"):  # only tensors of tokens are joined
        return "return_dict_in_generate"
    return None


def _setting(model: Any, options: Mapping[str, Any], name: str) -> Any:
    """Look a setting up where `generate` does: in the call, and then in each config."""
    configs = options.get("generation_config"), getattr(model, "generation_config", None)
    values = [options.get(name)]
    values += [getattr(config, name, None) for config in configs]
    return next((value for value in values if value is not None), None)


def _end_ids(model: Any, options: Mapping[str, Any]) -> list[int]:
    end = _setting(model, options, "eos_token_id")
    if end is None:
        return []
    return torch.as_tensor(end).flatten().tolist()


def _padding(model: Any, options: Mapping[str, Any]) -> int:
    pad = _setting(model, options, "pad_token_id")
    end_ids = _end_ids(model, options)
    beams = _setting(model, options, "num_beams") or 1
    # Beam search takes a padding id of 0 for none, and pads with the end token.
    has_none = pad is None or (not pad and beams > 1)
    if has_none and end_ids:
        return int(end_ids[0])
    return int(torch.as_tensor(pad or 0).flatten()[0])


def _joined(outputs: list[Tensor], padding: int) -> Tensor:
    longest = max(output.shape[1] for output in outputs)
    padded = [F.pad(output, (0, longest - output.shape[1]), value=padding) for output in outputs]
    return torch.cat(padded)
