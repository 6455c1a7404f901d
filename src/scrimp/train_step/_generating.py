"""A Hugging Face model's `generate`, on as many rows at a time as fit in a budget."""

import math
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from scrimp.errors import InputError, ScrimpError
from scrimp.memory._allocator import tune_allocator
from scrimp.memory._devices import is_out_of_memory
from scrimp.memory._sizes import MIB, budget_too_small, round_up
from scrimp.train_step._passes import GAPS, Passes, described
from scrimp.train_step._rows import RowBatch
from scrimp.train_step._runner import BatchRunner
from scrimp.train_step.offloading._planner import OffloadPlanner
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
_MEASURED_STEPS = 4
_USUAL_STEPS = 20  # transformers' own limit, where none is set
_GROWTH = 2  # the cache is copied when it grows, and when beams are reordered


class _Measured(BaseException):
    """A signal to stop generating. Not an `Exception`, so that no model catches it."""


def generate(runner: BatchRunner, inputs: dict[str, Any]) -> Any:
    """Return what `model.generate(**inputs)` would."""
    passes, planner = runner.passes, runner.planner
    model: Any = passes.module
    if not hasattr(model, "generate"):
        raise InputError(
            f"{type(model).__name__} has no generate method. Use a Hugging Face model."
        )
    tensors = {k: v for k, v in inputs.items() if isinstance(v, Tensor) or k == "encoder_outputs"}
    tensors = {name: value for name, value in tensors.items() if not name.endswith("_token_id")}
    options = {name: value for name, value in inputs.items() if name not in tensors}
    batch = RowBatch(tensors) if tensors else None
    count = batch.count if batch else 1
    # Memory is checked only between steps, so a step must give back what it frees.
    tune_allocator(torch.get_num_threads())
    passes.begin()
    row_bytes = _row_bytes(passes, batch.rows(slice(0, 1)) if batch else {}, options)

    whole = [name for name in _WHOLE_BATCH if options.get(name)]
    whole += ["return_dict_in_generate"] * bool(_setting(model, options, "return_dict_in_generate"))
    least = count if whole or (batch and batch.unsplittable) else 1
    first_use = 0 if passes.has_run else passes.device.profile.first_use_bytes
    held = passes.device.held_bytes() + first_use
    if isinstance(planner, OffloadPlanner):
        held -= planner.movable_bytes()
        if least * row_bytes <= passes.ceiling - held:
            planner.make_room(count * row_bytes)
            passes.device.release_cached()
            held = passes.device.held_bytes() + first_use
    size, outputs, start = min(count, (passes.ceiling - held) // row_bytes), [], 0
    while start < count:
        if size < least:
            minimum = passes.budget - passes.ceiling + held + least * row_bytes + 32 * MIB
            notes = [f"The batch is not split, because of {whole[0]}."] if whole else []
            raise budget_too_small("Generating", round_up(minimum, MIB), passes.budget, *notes)
        rows = batch.rows(slice(start, min(count, start + size))) if batch else {}
        try:
            outputs.append(_generated(passes, rows, options))
            start += size
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            size, row_bytes = size // 2, max(2 * row_bytes, 2 * (passes.ceiling - held) // size)
    return outputs[0] if len(outputs) == 1 else _joined(outputs, _padding(model, options))


def _generated(passes: Passes, rows: Any, options: dict[str, Any]) -> Any:
    """Generate for some rows. Raise `OutOfRoom` if the estimate of their memory proves too low."""
    device = passes.device
    if device.is_host:
        device.release_cached()

    def check(_: Tensor, scores: Tensor) -> Tensor:
        make_room(device, passes.budget - passes.ceiling, passes.ceiling)
        if device.held_bytes() > passes.ceiling:
            raise OutOfRoom
        return scores

    processors = [*(options.get("logits_processor") or ()), *[check] * device.is_host]
    with device.limited_to(passes.budget), passes.streaming(passes.must_stream()):
        model: Any = passes.module
        return model.generate(
            **passes.on_device(rows), **options | {"logits_processor": processors}
        )


def _row_bytes(passes: Passes, row: Any, options: dict[str, Any]) -> int:
    """Measure a few steps for one row, and extend their growth to the longest output allowed."""
    options = {k: v for k, v in options.items() if k not in (*_WHOLE_BATCH, "stop_strings")}
    room = int((passes.ceiling - passes.device.held_bytes()) / GAPS)
    work = partial(_first_steps, passes, row, options)
    found = passes.probed(work, room, exact=True, streams=bool(passes.offloader))
    assert found is not None
    peaks, lives = found
    growth = max(0, *(each[-1] - each[-2] for each in (peaks, lives))) if len(peaks) > 2 else 0
    limits = (_setting(passes.module, options, name) for name in ("max_new_tokens", "max_length"))
    steps = next(filter(None, limits), _USUAL_STEPS)
    return math.ceil(GAPS * max(1, *peaks, peaks[-1] + _GROWTH * growth * steps))


def _first_steps(
    passes: Passes, row: Any, options: dict[str, Any], probe: Probe
) -> tuple[list[int], list[int]]:
    """Return the peak bytes of each step, and the bytes that are alive at its end."""
    model: Any = passes.module
    peaks, lives, end = [], [], _setting(model, options, "eos_token_id")
    ends = [] if end is None else torch.as_tensor(end).flatten().tolist()

    def note(_: Tensor, scores: Tensor) -> Tensor:
        peaks.append(probe.take_peak())
        lives.append(probe.live_bytes)
        if len(peaks) == _MEASURED_STEPS:
            raise _Measured
        if ends:  # so that it runs for long enough to show its growth
            scores[:, [end for end in ends if end < scores.shape[1]]] = -math.inf
        return scores

    try:
        with suppress(_Measured), probe.watch(), passes.streaming(True, measures=True):
            model.generate(**passes.on_device(row), **options | {"logits_processor": [note]})
            peaks.append(probe.take_peak())
            lives.append(lives[-1] if lives else 0)
    except Exception as error:
        if not probe.is_fake:
            raise
        raise ScrimpError(
            f"One row does not fit in the budget, and its size could not be found "
            f"({described(error)}). Try a larger budget."
        ) from error
    passes.has_run |= not probe.is_fake
    return peaks, lives


def _setting(model: Any, options: Mapping[str, Any], name: str) -> Any:
    """Look a setting up where `generate` does: in the call, and then in each config."""
    configs = options.get("generation_config"), getattr(model, "generation_config", None)
    values = (options.get(name), *(getattr(config, name, None) for config in configs))
    return next((value for value in values if value is not None), None)


def _padding(model: Any, options: Mapping[str, Any]) -> int:
    pad, end = (_setting(model, options, name) for name in ("pad_token_id", "eos_token_id"))
    # Beam search takes a padding id of 0 for none, and pads with the end token.
    uses_end = pad is None or (not pad and (_setting(model, options, "num_beams") or 1) > 1)
    chosen = end if uses_end and end is not None else pad or 0
    return int(torch.as_tensor(chosen).flatten()[0])


def _joined(outputs: list[Tensor], padding: int) -> Tensor:
    longest = max(output.shape[1] for output in outputs)
    pad = torch.nn.functional.pad
    return torch.cat([pad(each, (0, longest - each.shape[1]), value=padding) for each in outputs])
