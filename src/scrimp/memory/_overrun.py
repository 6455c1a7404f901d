"""Saying so if a process passes its budget, as code that scrimp only calls can make it do."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from scrimp.memory._device_memory import DeviceMemory
from scrimp.memory._sizes import format_size

_log = logging.getLogger("scrimp")


@contextmanager
def keeping_to(device: DeviceMemory, budget: int) -> Iterator[None]:
    """Limit a GPU's allocator to `budget`. On a CPU, warn if the block's peak passes it."""
    with device.limited_to(budget), reporting_overruns(device, budget):
        yield
        device.follow_growth()


@contextmanager
def reporting_overruns(device: DeviceMemory, budget: int) -> Iterator[None]:
    if not device.is_host:  # asking a GPU is slow, and its allocator cannot pass the limit
        yield
        return
    # A process that is over the budget already is refused, and its error says why.
    was_inside = device.resident_bytes() <= budget
    earlier_peak = device.peak_bytes()
    try:
        yield
    finally:
        peak = device.peak_bytes()
        if was_inside and peak > max(budget, earlier_peak):
            _log.warning(
                f"The process reached {format_size(peak)}, which is over its budget of "
                f"{format_size(budget)}. Something took memory that scrimp cannot measure, such "
                "as a NumPy array or another thread. Leave it that much room."
            )
