"""The memory that a budget counts on a device. This module does not import torch."""

from contextlib import AbstractContextManager, nullcontext

from scrimp.memory import _host
from scrimp.memory._allocator import trim_heap
from scrimp.memory._libraries import LIBRARY_PAGES
from scrimp.memory._profiles import PROFILES


class DeviceMemory:
    """On the CPU, that is the resident memory of the whole process. `Cuda` has a GPU's."""

    def __init__(self, kind: str) -> None:
        self.is_host = kind == "cpu"
        self.profile = PROFILES[kind]

    def resident_bytes(self) -> int:
        """Return the bytes that currently count against a budget."""
        return _host.resident_bytes()

    def held_bytes(self) -> int:
        """Return the bytes that a plan must leave room for: those resident, and evicted code."""
        if self.is_host:
            return self.resident_bytes() + LIBRARY_PAGES.evicted_bytes()
        return self.resident_bytes()

    def peak_bytes(self) -> int:
        """Return the highest value that `resident_bytes` has ever had."""
        return _host.peak_resident_bytes()

    def available_bytes(self) -> int:
        """Return the highest value that `resident_bytes` could reach."""
        return _host.available_bytes()

    def release_cached(self) -> None:
        """Release the memory that the allocator keeps for reuse."""
        trim_heap()

    def limited_to(self, budget: int) -> AbstractContextManager[None]:
        """Return a context in which the allocator itself keeps to `budget`, if it is able to."""
        return nullcontext()

    def follow_growth(self) -> None:
        """Notice what libraries have taken outside the allocator. Call it after each update."""


HOST_MEMORY = DeviceMemory("cpu")
