"""The peak memory of a block of code."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from scrimp.memory._devices import DeviceName, get_device

_SAMPLE_SECONDS = 0.001


@dataclass
class Usage:
    """What the whole process held on a device, counted as a budget counts it."""

    start_bytes: int
    peak_bytes: int

    @property
    def added_bytes(self) -> int:
        """How far the peak rose above the start."""
        return self.peak_bytes - self.start_bytes


@contextmanager
def measure(device: DeviceName = "cpu") -> Iterator[Usage]:
    """Measure the peak memory of this process on `device` while the block runs.

    A peak above all earlier ones is exact. A lower one is sampled every millisecond, because
    resetting the system's own high-water mark would hide earlier peaks from other tools.
    """
    target = get_device(device)
    start, earlier_peak = target.held_bytes(), target.peak_bytes()
    usage = Usage(start, start)
    done = threading.Event()

    def sample() -> None:
        target.bind()
        while not done.wait(_SAMPLE_SECONDS):
            usage.peak_bytes = max(usage.peak_bytes, target.held_bytes())

    sampler = threading.Thread(target=sample, name="scrimp-meter", daemon=True)
    sampler.start()
    try:
        yield usage
    finally:
        done.set()
        sampler.join()
        peak = target.peak_bytes()
        new_record = peak if peak > earlier_peak else 0
        usage.peak_bytes = max(usage.peak_bytes, target.held_bytes(), new_record)
