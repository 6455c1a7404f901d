"""Measurement of the peak memory of a block of code."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from scrimp.memory._devices import DeviceName, get_device

_SAMPLE_SECONDS = 0.001


@dataclass
class Usage:
    """The memory that the whole process held on a device, counted as a budget counts it.

    On the CPU, this is resident memory. On a GPU, it is the CUDA context plus the memory that
    torch has reserved. `scrimp.measure` creates this object.

    Args:
        start_bytes: The initial value of `start_bytes`.
        peak_bytes: The initial value of `peak_bytes`.

    Attributes:
        start_bytes: The bytes held when the measured block began.
        peak_bytes: The most bytes held during the block. It is final once the block has ended.
    """

    start_bytes: int
    peak_bytes: int

    @property
    def added_bytes(self) -> int:
        """The growth during the block: `peak_bytes` minus `start_bytes`."""
        return self.peak_bytes - self.start_bytes


@contextmanager
def measure(device: DeviceName = "cpu") -> Iterator[Usage]:
    """Measure the peak memory of this process on `device` while a `with` block runs.

    A peak above all earlier peaks of the process is exact. A lower peak is sampled every
    millisecond, because resetting the system's own high-water mark would hide earlier peaks from
    other tools.

    Args:
        device: The device to measure: "cpu", "cuda", "cuda:N", "auto" or a `torch.device`.

    Yields:
        A `Usage`, whose peak is final once the block has ended.

    Raises:
        InputError: If `device` is not the CPU or an available CUDA GPU.
    """
    target = get_device(device)
    start = target.resident_bytes()
    earlier_peak = target.peak_bytes()
    usage = Usage(start, start)
    done = threading.Event()

    def sample() -> None:
        target.bind()
        while not done.wait(_SAMPLE_SECONDS):
            usage.peak_bytes = max(usage.peak_bytes, target.resident_bytes())

    sampler = threading.Thread(target=sample, name="scrimp-meter", daemon=True)
    sampler.start()
    try:
        yield usage
    finally:
        done.set()
        sampler.join()
        peak = target.peak_bytes()
        usage.peak_bytes = max(usage.peak_bytes, target.resident_bytes())
        if peak > earlier_peak:  # a new record was set in the block, and is exact
            usage.peak_bytes = max(usage.peak_bytes, peak)
