"""A Hugging Face model's `generate`, on as many rows at a time as fit in a budget."""

import math
from collections.abc import Mapping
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
from scrimp.train_step._passes import Passes, described
from scrimp.train_step._plan import Constraints
from scrimp.train_step._planning import StepPlanner
from scrimp.train_step._rows import RowBatch
from scrimp.train_step.probing._pressure import make_room
from scrimp.train_step.probing._probe import OutOfRoom, Probe

# These hold state, or are told about rows by their place in the batch.
_WHOLE_BATCH = [
    "logits_processor",
    "past_key_values",
    "prefix_allowed_tokens_fn",
    "stopping_criteria",
    "streamer",
]
_MEASURED_STEPS = 4  # the first takes the whole prompt, so growth shows only in later ones
_USUAL_STEPS = 20  # transformers' own limit, where none is set
_GROWTH = 2  # the cache is copied when it grows, and when beams are reordered


class _Measured(BaseException):
    """A signal to stop generating. Not an `Exception`, so that no model catches it."""


class _Steps(NamedTuple):
    """The bytes that the first steps for one row take."""

    peaks: list[int]
    alive: list[int]  # at the end of each


def generate(
    passes: Passes,
    meter: Meter,
    planner: StepPlanner,
    constraints: Constraints,
    inputs: dict[str, Any],
) -> Any:
    """Return what `model.generate(**inputs)` would."""
    model = passes.module
    if not hasattr(model, "generate"):
        raise InputError(
            f"{type(model).__name__} has no generate method. Use a Hugging Face model."
        )
    tensors = {name: value for name, value in inputs.items() if _has_rows(name, value)}
    options = {name: value for name, value in inputs.items() if name not in tensors}
    batch = RowBatch(tensors) if tensors else None
    count = batch.count if batch else 1
    # Memory is checked only between steps, so a step must give back what it frees.
    tune_allocator(torch.get_num_threads())
    passes.begin()
    row_bytes = _row_bytes(passes, meter, _rows(batch, 0, 1), options)

    obstacle = _option_that_needs_all_rows(model, options)
    is_unsplittable = batch is not None and batch.unsplittable is not None
    least = count if obstacle or is_unsplittable else 1
    ledger = _ledger(passes, meter)
    if passes.budget.offloader:
        ledger = ledger.adding({"runtime": -planner.movable_bytes()})
        if least * row_bytes <= ledger.room:
            # The weights that come in fill the rest, and bringing them may grow the process.
            wanted = count * row_bytes
            planner.make_room(wanted, constraints)
            ledger = _ledger(passes, meter)
            while ledger.room < least * row_bytes and wanted < ledger.budget:
                wanted += least * row_bytes - ledger.room + ledger.profile.runtime_step
                planner.make_room(wanted, constraints)
                ledger = _ledger(passes, meter)

    size = min(count, ledger.room // row_bytes)
    outputs = []
    start = 0
    while start < count:
        if size < least:
            raise _refusal(ledger.adding({"working": least * row_bytes}), obstacle)
        rows = _rows(batch, start, min(count, start + size))
        try:
            outputs.append(_generated(passes, rows, options))
            start += size
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            # A row took more than its estimate, and more than its share of the room.
            row_bytes = max(2 * row_bytes, 2 * ledger.room // size)
            size //= 2
    if len(outputs) == 1:
        return outputs[0]
    return _joined(outputs, _padding(model, options))


def _has_rows(name: str, value: object) -> bool:
    if name.endswith("_token_id"):
        return False
    return isinstance(value, Tensor) or name == "encoder_outputs"


def _rows(batch: RowBatch | None, start: int, stop: int) -> Any:
    if batch is None:
        return {}
    return batch.rows(slice(start, stop))


def _option_that_needs_all_rows(model: Any, options: dict[str, Any]) -> str | None:
    for name in _WHOLE_BATCH:
        if options.get(name):
            return name
    if _setting(model, options, "return_dict_in_generate"):  # only tensors of tokens are joined
        return "return_dict_in_generate"
    return None


def _ledger(passes: Passes, meter: Meter) -> Ledger:
    """Return the account of all that the process holds now, or has yet to load."""
    passes.device.release_cached()  # or what measuring has freed would count as held
    held = passes.device.held_bytes()
    if not meter.has_kernels:
        held += passes.device.profile.first_use_bytes
    return passes.budget.ledger.with_reserve().adding({"runtime": held})


def _refusal(ledger: Ledger, obstacle: str | None) -> ScrimpError:
    notes = []
    if obstacle:
        notes.append(f"The batch is not split, because of {obstacle}.")
    return ledger.refusal("Generating", *notes, margin=ledger.profile.retry_margin)


def _generated(passes: Passes, rows: Any, options: dict[str, Any]) -> Any:
    """Generate for some rows. Raise `OutOfRoom` if the estimate of their memory proves too low."""
    model: Any = passes.module
    device = passes.device
    ceiling = passes.budget.ceiling

    def check(_: Tensor, scores: Tensor) -> Tensor:
        make_room(device, device.profile.reserve_bytes, ceiling)
        if device.held_bytes() > ceiling:
            raise OutOfRoom
        return scores

    processors = list(options.get("logits_processor") or ())
    if device.is_host:  # a GPU's allocator keeps to the budget by itself
        device.release_cached()
        processors.append(check)
    options = options | {"logits_processor": processors}
    with device.limited_to(passes.budget.nbytes), passes.reaching_weights():
        return model.generate(**passes.on_device(rows), **options)


def _row_bytes(passes: Passes, meter: Meter, row: Any, options: dict[str, Any]) -> int:
    """Measure a few steps for one row, and extend their growth to the longest output allowed."""
    left_out = *_WHOLE_BATCH, "stop_strings"
    options = {name: value for name, value in options.items() if name not in left_out}
    work = partial(_first_steps, passes, meter, row, options)
    room = passes.budget.room_for_tensors()
    steps = meter.probed(work, room, exact=True, streams=passes.streamer is not None)
    assert steps is not None
    peaks, alive = steps
    growth = 0
    if len(peaks) > 2:
        growth = max(0, peaks[-1] - peaks[-2], alive[-1] - alive[-2])
    longest = (
        _setting(passes.module, options, "max_new_tokens")
        or _setting(passes.module, options, "max_length")
        or _USUAL_STEPS
    )
    last_peak: int = peaks[-1] + _GROWTH * growth * longest
    return math.ceil(GAPS * max(1, *peaks, last_peak))


def _first_steps(
    passes: Passes, meter: Meter, row: Any, options: dict[str, Any], probe: Probe
) -> _Steps:
    model: Any = passes.module
    peaks: list[int] = []
    alive: list[int] = []
    end_ids = _end_ids(model, options)

    def note(_: Tensor, scores: Tensor) -> Tensor:
        peaks.append(probe.take_peak())
        alive.append(probe.live_bytes)
        if len(peaks) == _MEASURED_STEPS:
            raise _Measured
        if end_ids:  # so that it runs for long enough to show its growth
            scores[:, [end for end in end_ids if end < scores.shape[1]]] = -math.inf
        return scores

    as_if_offloaded: AbstractContextManager[None] = nullcontext()
    if passes.streamer:
        as_if_offloaded = passes.streamer.for_inference(measures=True)
    try:
        with suppress(_Measured), probe.watch(), as_if_offloaded:
            model.generate(**passes.on_device(row), **options | {"logits_processor": [note]})
            peaks.append(probe.take_peak())
            alive.append(alive[-1] if alive else 0)
    except Exception as error:
        if not probe.is_fake:
            raise
        raise ScrimpError(
            f"One row does not fit in the budget, and its size could not be found "
            f"({described(error)}). Try a larger budget."
        ) from error
    if not probe.is_fake:
        meter.note_real_pass()
    return _Steps(peaks, alive)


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
